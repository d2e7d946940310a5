"""Reading sentences and their translations: from a table, or from two files aligned by line."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

from jaxemb.errors import InputError
from jaxemb.formats.decoding import OnBadRow, TextFile, display_name
from jaxemb.formats.readers.file_format import Request
from jaxemb.formats.reading import open_records
from jaxemb.formats.records import Record, choose_column, each_row, find_column, text_of
from jaxemb.formats.sources import can_reread, find_sources
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, Line
from jaxemb.text.words import as_string

Pair = tuple[str, str]

_USUAL_COLUMNS = (("source", "text"), ("target", "text_pair", "translation"))
_HINT = (
    "Name two files that are aligned by line, the source first, as in data.train=[train.en,"
    "train.de]. Or name a table, with data.column and data.pair_column."
)


class PairOptions(CorpusOptions):
    """A pair is read as a document of two lines: the source, and then its translation."""

    split_sentences: Literal[False] = False
    pair_column: str | None = None
    side: Literal[0, 1] | None = None
    """Read only the sources, or only the translations."""

    def find(self, names: Sequence[str]) -> list[str]:
        """The order of two aligned files says which is translated, so no glob may decide it."""
        found = [find_sources([name]) for name in names]
        for name, sources in zip(names, found, strict=True):
            if len(sources) > 1 and not all(map(self._is_table, sources)):
                raise InputError(f"Which of the files of {name} is translated into which? {_HINT}")
        return list(itertools.chain.from_iterable(found))

    def grouped(self, sources: Sequence[str]) -> list[list[str]]:
        """Each table alone, and each text file with the one after it."""
        groups = []
        for is_table, run in itertools.groupby(sources, self._is_table):
            files = list(run)
            size = 1 if is_table else 2
            if len(files) % size:
                raise InputError(f"{display_name(files[-1])} has no file of translations. {_HINT}")
            groups += [files[at : at + size] for at in range(0, len(files), size)]
        return groups

    def lines(self, sources: Sequence[str], on_bad: OnBadRow) -> Iterator[Line]:
        for first, *rest in self.grouped(sources):
            pairs = self._aligned(first, rest[0], on_bad) if rest else self._table(first, on_bad)
            for source, target in pairs:
                both = [(source, True), (target, False)]
                yield from both if self.side is None else [both[self.side]]

    def _is_table(self, source: str) -> bool:
        """By its name or its format. If columns are named, text with tabs is one too."""
        if not can_reread(source):  # A pipe is refused later, and must not be read here.
            return True
        with open_records(source, self, Request()) as (layout, _):
            if layout.is_table or self.format or not (self.column or self.pair_column):
                return layout.is_table
        with TextFile(source, self.encoding) as file:
            return sum("\t" in line for line in file.sample) > len(file.sample) / 2

    def _table(self, source: str, on_bad: OnBadRow) -> Iterator[Pair]:
        def read(record: Record) -> Pair:
            columns = self._columns(list(record.fields), record.where)
            first, second = (as_string(text_of(record, column)).strip() for column in columns)
            if not (first and second):
                blank = columns[1] if first else columns[0]
                raise InputError(f"{record.where}: the column '{blank}' is blank. Fill it in.")
            return first, second

        request = Request(
            column=self.column,
            pair_column=self.pair_column,
            known=list(itertools.chain(*_USUAL_COLUMNS)),
            needs_columns=True,
            choose=lambda names: self._columns(names, display_name(source)),
            on_bad=on_bad,
        )
        with open_records(source, self, request) as (_, records):
            yield from each_row(read, records, on_bad)

    def _columns(self, names: list[str], where: str) -> list[str]:
        chosen = []
        for given, usual in zip((self.column, self.pair_column), _USUAL_COLUMNS, strict=True):
            found = find_column(names, usual)
            if not (given or found):
                listed = ", ".join(f"{name!r:.40}" for name in names[:20])
                raise InputError(
                    f"{where}: which of the columns {listed} is translated into which? Name them"
                    " with data.column and data.pair_column (or --column and --pair-column)."
                )
            chosen.append(names[choose_column(names, given or names[found[0]], where)])
        if chosen[0] == chosen[1]:
            raise InputError(
                f"{where}: '{chosen[0]}' cannot be both the source and its translation. Name two"
                " columns, with data.column and data.pair_column."
            )
        return chosen

    def _aligned(self, first: str, second: str, on_bad: OnBadRow) -> Iterator[Pair]:
        """Lines that are blank in both files hold no pair, and are passed over."""
        faults: list[InputError] = []
        request = Request(on_bad=faults.append)
        with (
            open_records(first, self, request) as (_, sources),
            open_records(second, self, request) as (_, targets),
        ):
            for records in itertools.zip_longest(sources, targets):
                texts = (each.fields["text"] if each else "" for each in records)
                source, target = (as_string(text).strip() for text in texts)
                if source and target:
                    yield source, target
                elif faults:
                    on_bad(faults[0])
                    faults.clear()
                elif source or target:
                    filled, other = records if source else records[::-1]
                    if not other:
                        raise InputError(
                            f"{filled.where} has no partner, since"
                            f" {display_name(second if source else first)} ends before it. Aligned"
                            " files need as many lines each: find where they fall out of step."
                        )
                    on_bad(InputError(f"{other.where} is blank, and {filled.where} is not."))
