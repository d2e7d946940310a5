"""Tokenizing raw text into a prepared corpus, in parts, on any number of workers."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from jaxemb.cluster.parts import Group, Receipt, make_parts
from jaxemb.cluster.workers import Workers
from jaxemb.data.corpus import FORMAT_VERSION, Corpus, write_description, write_part
from jaxemb.data.encoding import encode
from jaxemb.data.lines import CorpusOptions, Lines, RawText, read_batches
from jaxemb.errors import warn
from jaxemb.storage.parts import PartsFolder
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import write_files
from jaxemb.text.vocabulary import UNITS, Vocabulary

_LEARNED = "vocabulary.json"


@dataclass(frozen=True)
class _Tokenizing:
    vocabulary: Vocabulary
    options: CorpusOptions
    suffix: ClassVar[str] = ".bin"

    def batches(self, group: Group) -> Iterator[Lines]:
        return read_batches(group.sources, self.options)

    def write(self, batch: Lines, path: Path) -> Receipt:
        receipt = write_part(encode(batch.lines, self.vocabulary, self.options), path)
        return receipt | {"skipped": batch.skipped, "first_fault": batch.first_fault}


class ToLearn(NamedTuple):
    """A vocabulary that is yet to be learned from the text."""

    recipe: object
    """The settings that decide it, in JSON's types."""
    learn: Callable[[], Vocabulary]


def _learned_once(wanted: ToLearn, text: RawText, folder: PartsFolder) -> Vocabulary:
    """A rerun keeps the vocabulary, and so the parts, even if some of the files were mended."""
    path, groups = folder.scratch / _LEARNED, [json.dumps(group.identity) for group in text.groups]
    kept = json.loads(path.read_bytes()) if path.exists() else {"groups": []}
    if set(kept["groups"]).isdisjoint(groups):
        vocabulary = wanted.learn()
        folder.forget(folder.receipts())  # any parts were made with the earlier vocabulary
        kept = {"groups": groups, "unit": vocabulary.unit, "files": vocabulary.files()}
        write_files(folder.scratch, {_LEARNED: json.dumps(kept)})
    return UNITS[kept["unit"]].from_files(kept["files"], str(path))


def prepare_corpus(
    text: RawText, wanted: Vocabulary | ToLearn, output: Name, workers: Workers
) -> Corpus:
    """Make a corpus, or the parts of it that an earlier try left undone."""
    folder, options = PartsFolder(output), text.options.model_dump()
    # Skipping may be turned on for a rerun: a part that is done had nothing to skip.
    reading = {key: value for key, value in options.items() if key != "skip_bad_rows"}
    recipe = wanted.recipe if isinstance(wanted, ToLearn) else wanted.files()
    with folder.opened({"format": FORMAT_VERSION, "vocabulary": recipe, **reading}):
        vocabulary = _learned_once(wanted, text, folder) if isinstance(wanted, ToLearn) else wanted
        maker = _Tokenizing(vocabulary, text.options)
        parts = make_parts(maker, text.groups, folder, workers, "Tokenizing")
        skipped = sum(part["skipped"] for part in parts)
        origin = {"sources": text.origin(), "options": options}
        write_description(folder.path, parts, vocabulary, skipped_rows=skipped, origin=origin)
    if skipped:
        first = next(part["first_fault"] for part in parts if part["skipped"])
        warn(f"Skipped {skipped:,} bad row(s). The first: {first}")
    return Corpus(output)
