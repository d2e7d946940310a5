"""The raw text of a corpus: checking its files, and reading them a batch at a time."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxemb.devices.parallel_writing import Group, in_groups
from jaxemb.devices.workers import Workers
from jaxemb.errors import InputError
from jaxemb.formats.decoding import OnBadRow, display_name
from jaxemb.formats.memory import MemorySource
from jaxemb.formats.reading import ReadOptions, read_corpus_lines
from jaxemb.formats.sources import can_reread, describe, divide, find_sources
from jaxemb.pretraining.corpus.token_shards import MANIFEST
from jaxemb.text.tokenizers import TOKENIZER_FILES

BATCH_CHARACTERS = 1 << 22
_PASSAGES_IN_BATCH = 64  # A long document is cut into so many for each batch.
_CONTEXT_CHARACTERS = 1000
_LEAST_PARALLEL_BYTES = 1 << 22  # For less, starting processes takes longer than the work.
_DATA_SET_BYTES = 1 << 26  # A shard of a TensorFlow data set holds about this much.

Line = tuple[str, bool]  # The text, and whether it begins a document.


class Passage(NamedTuple):
    """A document with all its white space, or some whole lines of a long one.

    The tokens at a cut depend on the text on both sides, so a passage comes with some of that.
    """

    text: str
    before: str = ""
    """Empty if it begins its document."""
    after: str = ""


class CorpusOptions(ReadOptions):
    split_sentences: bool = True
    """Cut lines into sentences, so that a line may be a paragraph."""
    skip_bad_rows: bool = False
    """Count a row that cannot be read, and leave it out."""

    def find(self, names: Sequence[str]) -> list[str]:
        return find_sources(names)

    def grouped(self, sources: Sequence[str]) -> list[list[str]]:
        """The sources, in groups that can each be read without the others."""
        return in_groups(sources)

    def lines(self, sources: Sequence[str], on_bad: OnBadRow) -> Iterator[Line]:
        for text, begins in self._texts(sources, on_bad):
            for line in filter(str.strip, text.replace("\r", "\n").split("\n")):
                yield line, begins
                begins = False

    def passages(self, sources: Sequence[str], on_bad: OnBadRow) -> Iterator[Passage]:
        lines: list[str] = []
        size, before = 0, ""
        for line, begins in self._texts(sources, on_bad):
            if lines and begins:
                yield Passage("\n".join(lines), before)
                lines, size, before = [], 0, ""
            elif size > BATCH_CHARACTERS // _PASSAGES_IN_BATCH:
                text = "\n".join(lines) + "\n"
                yield Passage(text, before, after=line[:_CONTEXT_CHARACTERS])
                lines, size, before = [], 0, text[-_CONTEXT_CHARACTERS:]
            lines.append(line)
            size += len(line) + 1
        if lines:
            yield Passage("\n".join(lines), before)

    def _texts(self, sources: Sequence[str], on_bad: OnBadRow) -> Iterator[Line]:
        """The lines of a text file, or the cells of a table, which may hold line ends."""
        begins = True
        for source in sources:
            for text in read_corpus_lines(source, self, on_bad):
                is_blank = not text or text.isspace()
                if not is_blank:
                    yield text, begins
                begins = is_blank


@dataclass
class TextBatch:
    """Lines or passages, and a count of the bad rows that were passed over among them."""

    skips_bad_rows: bool
    items: list[Any] = field(default_factory=list)
    size: int = 0
    skipped: int = 0
    first_fault: str | None = None

    def on_bad(self, error: InputError) -> None:
        if not self.skips_bad_rows:
            raise InputError(f"{error} To count and skip such rows, set data.skip_bad_rows=true.")
        self.skipped += 1
        self.first_fault = self.first_fault or str(error)


def read_batches(
    options: CorpusOptions, sources: Sequence[str], whole_documents: bool
) -> Iterator[TextBatch]:
    read = options.passages if whole_documents else options.lines
    batch = TextBatch(options.skip_bad_rows)

    def on_bad(error: InputError) -> None:
        batch.on_bad(error)  # This is whichever batch is being filled by then.

    for item in read(sources, on_bad):
        if batch.size >= BATCH_CHARACTERS:
            yield batch
            batch = TextBatch(options.skip_bad_rows)
        batch.items.append(item)
        batch.size += len(item[0]) + 1
    if batch.items:
        yield batch


def _check(options: CorpusOptions, sources: list[str]) -> None:
    for group in options.grouped(sources):
        batch = TextBatch(options.skip_bad_rows)
        if not any(options.lines(group, batch.on_bad)):
            empty = f"{display_name(group[0])} has no text. Remove it from the corpus."
            raise InputError(batch.first_fault or empty)


class RawText:
    """The files of a corpus, in the groups that workers read them in."""

    def __init__(self, sources: Sequence[str], options: CorpusOptions):
        if pipes := [source for source in sources if not can_reread(source)]:
            raise InputError(
                f"A corpus is read more than once, so it cannot be a pipe ({pipes[0]})."
            )
        for source in sources:
            folder = source.removesuffix(MANIFEST)
            if folder != source and any(folder + name in sources for name in TOKENIZER_FILES):
                raise InputError(
                    f"{folder or './'} is a prepared corpus, not text. Name each such folder"
                    " itself, as in data.train=[first,second], and not by a glob or its parent."
                )
        self.sources, self.options = sources, options

    @functools.cached_property
    def groups(self) -> list[Group]:
        files = [file for source in self.sources for file in divide(source)]
        facts = dict(zip(files, describe(files), strict=True))
        groups = []
        for names in self.options.grouped(files):
            identity = [facts[name] for name in names]
            sizes = [_DATA_SET_BYTES if size is None else size for _, size, _ in identity]
            groups.append(Group(names, sum(sizes), identity))
        return groups

    def check_is_unchanged(self) -> None:
        """A file that was written to while it was read may have lost lines in the corpus."""
        current = RawText(self.sources, self.options).groups
        for before, now in zip(self.groups, current, strict=True):
            if before != now:
                raise InputError(
                    f"{before.sources[0]} changed during the job. Run the same command again once"
                    " nothing writes to it."
                )

    def origin(self) -> list[list[Any]]:
        """Names and sizes: enough to notice another corpus, and the same for a copy of this one."""
        return [[name, size] for name, size, _ in describe(self.sources)]

    def workers(self, scheduler: str | None = None) -> Workers:
        is_large = sum(group.size for group in self.groups) >= _LEAST_PARALLEL_BYTES
        # Other processes would each need a copy of a table in memory.
        in_memory = any(isinstance(source, MemorySource) for source in self.sources)
        return Workers(scheduler, all_cores=is_large and not in_memory)

    def check(self, workers: Workers) -> None:
        """Look into every file now, so that an empty or unreadable one fails the job at once."""
        check = functools.partial(_check, self.options)
        list(workers.map(check, [group.sources for group in self.groups]))
