"""Reading examples from files or from Python values."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import display_name, take_sample
from jaxemb.formats.records import RecordOptions, read_records
from jaxemb.formats.tables import Record, as_text, find_column
from jaxemb.tasks.columns import Columns, UsualColumns, choose_columns, header_names
from jaxemb.tasks.examples import Example, Passage, as_string
from jaxemb.tasks.labels import without_zero_fraction

if TYPE_CHECKING:  # it imports JAX, which reading does not need
    from jaxemb.checkpoint.task_spec import TaskSpec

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

    def __init__(self, spec: "TaskSpec", options: RecordOptions, labelled: bool):
        self.spec, self.labelled = spec, labelled
        usual = {
            key: getattr(spec.columns, key) for key in ("header", "skip_labels", "pretokenized")
        }
        self.options = options.replace(**{k: getattr(options, k) or v for k, v in usual.items()})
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

    def convert(self, inputs: Iterable[object]) -> Iterator[Example]:
        """Inputs that follow one another with the same fields are rows of one table."""

        def as_record(entry: tuple[int, object]) -> tuple[Record, bool]:
            number, given = entry
            fields = dict(given) if isinstance(given, Mapping) else self.as_fields(given)
            return Record(f"Input {number}", fields), isinstance(given, Mapping)

        rows = map(as_record, enumerate(inputs))
        for (_, is_row), run in itertools.groupby(rows, lambda row: (list(row[0].fields), row[1])):
            options = self.options if is_row else RecordOptions()
            yield from self._examples((record for record, _ in run), options)

    def as_fields(self, given: object) -> dict[str, object]:
        """The fields that a bare Python value stands for: a string, a list of words, or a pair."""
        may_be_pair = self.pairs or (self.pairs is None and isinstance(given, tuple))
        if may_be_pair and isinstance(given, tuple | list) and len(given) == 2:
            return {"text": given[0], "text_pair": given[1]}
        return {"text": list(given) if isinstance(given, tuple) else given}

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

    def choose_columns(self, sample: Sequence[Record], options: RecordOptions) -> Columns:
        names = options, self.spec.columns, self.usual_columns
        return choose_columns(sample, *names, pairs=self.pairs, labelled=self.labelled)

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        """The example's text, and then any others."""
        names = filter(None, (columns.text, columns.pair))
        return tuple(self.passage(required_field(record, name), record.where) for name in names)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> object:
        """The example's label, from the value in its column."""
        return one_label(value, record.where, self.listed_labels)

    def example(self, record: Record, columns: Columns) -> Example:
        texts, name = self.texts(record, columns), optional_field(record, "id")
        label = (
            self.label(required_field(record, columns.label), record, texts)
            if columns.label
            else None
        )
        title = optional_field(record, "title")
        return Example(
            record.where,
            texts[0],
            texts[1:],
            label,
            id=None if name is None else str(name),
            source=str(title) if title else None,
            places=record.places,
        )

    def passage(self, value: object, where: str) -> Passage:
        text = as_text(value, where)
        words = text.split() if self.options.pretokenized and isinstance(text, str) else text
        return words if isinstance(words, str) else tuple(words)

    def _examples(self, records: Iterator[Record], options: RecordOptions) -> Iterator[Example]:
        sample, skipped, blank = sample_of(records), 0, []
        if not sample:
            return
        self.columns = columns = self.choose_columns(sample, options)
        for record in itertools.chain(sample, records):
            example = self.example(record, columns)
            if isinstance(example.label, str) and example.label in options.skip_labels:
                skipped += 1
                continue
            texts = map(as_string, (example.text, *example.others))
            if self.labelled and not all(map(str.strip, texts)):
                blank.append(example.where)
            yield example
        if self.labelled and as_string(example.text).strip().casefold() in _TOTALS:
            warn(f"{example.where} looks like a row of totals, and is read as an example.")
        if blank:
            warn(f"{len(blank):,} row(s) have a label but an empty text. The first: {blank[0]}.")
        if skipped:
            marks = " or ".join(map(repr, options.skip_labels))
            warn(f"{skipped:,} row(s) are marked {marks} for no label, and were left out.")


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


def one_label(value: object, where: str, listed: Collection[str] = ()) -> str:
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
