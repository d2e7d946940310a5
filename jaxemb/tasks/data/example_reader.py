"""Reading examples from files or from Python values."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import ClassVar

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import display_name, take_sample
from jaxemb.formats.memory import MemorySource, class_names
from jaxemb.formats.readers import tfds
from jaxemb.formats.reading import RecordOptions, read_records
from jaxemb.formats.records import Record, as_text, find_column
from jaxemb.formats.texts import as_input
from jaxemb.tasks.data.columns import (
    Columns,
    UsualColumns,
    choose_columns,
    header_names,
    may_rerank,
)
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.data.labels import without_zero_fraction
from jaxemb.text.words import as_string

_TOTALS = ("total", "totals", "grand total")
# As R, pandas, Excel and SQL write them. "None" is too often a real label.
_MISSING = ("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "#N/A", "#VALUE!", "#REF!")


class ExampleReader:
    """Reads a text or a pair, and one label. A kind of task overrides what differs for it.

    The `options` come first, and the columns of the model's training are tried for the rest.
    """

    usual_columns: ClassVar[UsualColumns] = UsualColumns()
    tags_words: ClassVar[bool] = False
    """Whether each word has a label, so that a file may have a word a line."""
    reads_documents: ClassVar[bool] = False
    """Whether an example is a whole document, so that a file of plain text holds just one."""

    def __init__(self, spec: TaskSpec, options: RecordOptions, labelled: bool):
        self.spec, self.labelled = spec, labelled
        self.options = options.replace(
            header=options.header or spec.columns.header,
            skip_labels=options.skip_labels or spec.columns.skip_labels,
            pretokenized=options.pretokenized or spec.columns.pretokenized,
        )
        self.columns: Columns | None = None
        """Those of the last source that was read."""
        self.listed_labels = frozenset((*spec.labels, *self.options.skip_labels))

    @property
    def pairs(self) -> bool | None:
        """Whether there must be a column for a second text. With None, there may be one."""
        return self.spec.pairs

    def read(self, sources: Iterable[str]) -> Iterator[Example]:
        for source in sources:
            count = 0
            for example in self._examples(*self.records(source)):
                count += 1
                yield example
            if not count:
                raise InputError(f"{display_name(source)} holds no examples.")

    def convert(self, source: MemorySource) -> Iterator[Example]:
        """Items that follow one another with the same fields are rows of one table."""
        items = list(source.items())
        self._check_not_pairs_in_lists(items)
        for is_row, run in itertools.groupby(enumerate(items), lambda x: isinstance(x[1], dict)):
            records = (self.as_record(item, source.where(number)) for number, item in run)
            # The user's options name the columns of rows, and do not apply to bare values.
            options = self.options if is_row else RecordOptions()
            for _, table in itertools.groupby(records, lambda record: list(record.fields)):
                yield from self._examples(table, options)

    def _check_not_pairs_in_lists(self, items: Sequence[object]) -> None:
        """sentence-transformers takes a pair as a list, and a published model may read either."""
        are_twos = all(type(item) is list and len(item) == 2 for item in items)
        if self.pairs is None and items and are_twos:
            raise InputError(
                f"Is {items[0]!r:.80} a pair of texts, or one text of two words? Give a pair as a"
                " tuple, and such words as jaxemb.Words([...])."
            )
        are_texts = all(isinstance(item, str | list) for item in items)
        if may_rerank(self.spec, self.labelled) and len(items) == 2 and are_texts:
            raise InputError(
                f"Is {items!r:.80} a pair of texts, or two inputs? Give a pair as a tuple, and"
                " single texts as rows: [{'text': ...}, {'text': ...}]."
            )

    def as_record(self, given: object, where: str) -> Record:
        """The record that a Python value stands for: a row, a string, a list of words or a pair."""
        if isinstance(given, dict):
            return Record(where, given)
        is_nested = isinstance(given, list) and any(isinstance(part, list) for part in given)
        if self.reads_documents and is_nested:
            return Record(where, {"text": given})
        pairs = True if self.pairs is None and isinstance(given, tuple) else self.pairs
        text, pair = as_input(given, where, pairs)
        return Record(where, {"text": text} if pair is None else {"text": text, "text_pair": pair})

    def records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        """A file's records, and the options that are left for choosing among their fields."""
        records = read_records(
            source,
            self.options,
            header_names(self.spec.columns),
            bool(self.labelled or self.pairs or self.spec.pairs),
            usual=[*self.usual_columns.texts, *self.usual_columns.labels],
            labelled=self.labelled,
            tags=self.tags_words,
            predicates=self.spec.predicates,
            documents=self.reads_documents,
        )
        return records, self.options

    def declared_labels(self, source: str) -> tuple[str, ...]:
        """The labels in their order, if the source that was just read lists them."""
        column = self.columns and self.columns.label
        return (class_names(source, column) or tfds.class_names(source, column)) if column else ()

    def choose_columns(self, sample: Sequence[Record], options: RecordOptions) -> Columns:
        usual = self.usual_columns
        return choose_columns(sample, options, self.spec, usual, self.pairs, self.labelled)

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        """The example's text, and then any others."""
        names = filter(None, (columns.text, columns.pair))
        return tuple(self.passage(required_field(record, name), record.where) for name in names)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> object:
        """The example's label, from the value in its column."""
        return one_label(value, record.where, self.listed_labels)

    def example(self, record: Record, columns: Columns) -> Example:
        texts = self.texts(record, columns)
        label = None
        if columns.label:
            label = self.label(required_field(record, columns.label), record, texts)
        name = optional_field(record, "id")
        title = optional_field(record, "title")
        return Example(
            record.where,
            texts[0],
            texts[1:],
            label,
            id=None if name is None else str(name),
            source=str(title) if title else None,
            word_locations=record.locations,
        )

    def passage(self, value: object, where: str) -> Passage:
        text = as_text(value, where)
        words = text.split() if self.options.pretokenized and isinstance(text, str) else text
        return words if isinstance(words, str) else tuple(words)

    def _examples(self, records: Iterator[Record], options: RecordOptions) -> Iterator[Example]:
        sample = sample_of(records)
        if not sample:
            return
        self.columns = columns = self.choose_columns(sample, options)
        is_checked = self.labelled and not self.spec.legacy_labels
        if is_checked:
            _check_not_units(sample, columns)
        skipped, blank = 0, []
        for record in itertools.chain(sample, records):
            example = self.example(record, columns)
            if isinstance(example.label, str) and example.label in options.skip_labels:
                skipped += 1
                continue
            texts = map(as_string, example.passages)
            if self.labelled and not all(map(str.strip, texts)):
                blank.append(example.where)
            yield example
        if is_checked and as_string(example.text).strip().casefold() in _TOTALS:
            raise InputError(
                f"{example.where} looks like a row of totals. Delete it, or if it is an example,"
                " move it up."
            )
        if blank:
            warn(f"{len(blank):,} row(s) have a label but an empty text. The first: {blank[0]}.")
        if skipped:
            marks = " or ".join(map(repr, options.skip_labels))
            warn(f"{skipped:,} row(s) are marked {marks} for no label, and were left out.")


def _check_not_units(sample: Sequence[Record], columns: Columns) -> None:
    """A spreadsheet may give each column's unit under its name, which would become a label."""
    first, *others = sample
    label = first.fields.get(str(columns.label))
    has_text = first.fields.get(columns.text) not in (None, "")
    if has_text or not others or not isinstance(label, str) or not label.strip():
        return
    if all(record.fields.get(str(columns.label)) != label for record in others):
        raise InputError(
            f"{first.where} has no text, and a label that the next rows do not have,"
            f" {label!r:.40}. If it is a row of units, delete it. If not, move it down."
        )


def required_field(record: Record, name: str) -> object:
    if name not in record.fields:
        raise InputError(f"{record.where}: there is no {name!r:.40}.")
    return record.fields[name]


def optional_field(record: Record, name: str) -> object:
    """The field of this name in any letter case, or None."""
    found = find_column(list(record.fields), [name])
    return list(record.fields.values())[found[0]] if found else None


def sample_of(records: Iterator[Record]) -> list[Record]:
    return take_sample(records, lambda record: len(str(record.fields)))


def one_label(value: object, where: str, listed: Collection[str]) -> str:
    """What other programs write for a missing value is a label only if it is `listed`."""
    if isinstance(value, list | dict):
        raise InputError(f"{where}: expected one label, not {value!r:.60}.")
    label = "" if value is None else str(value).strip()
    if not label:
        raise InputError(f"{where}: the label is missing. Give it one, or remove the row.")
    if label in _MISSING and label not in listed:
        raise InputError(
            f"{where}: the label is missing ({label}). Give it one, or remove the row."
            f" If {label} is a label, list them all as task.labels."
        )
    # A written `.0` may be part of a code, such as 250.0, which only all the labels together show.
    whole = without_zero_fraction(label)
    is_number = isinstance(value, float) or (whole in listed and label not in listed)
    return whole if is_number else label
