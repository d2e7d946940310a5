"""Reading the labels of an example that may have several."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import regex
from pydantic import Field

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.readers.tables.cells import as_list
from jaxemb.formats.reading import RecordOptions
from jaxemb.formats.records import Record, choose_column, find_column
from jaxemb.tasks.data.columns import UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader, one_label, sample_of
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.task_config import WeightedConfig

Names = tuple[str, ...]
_USUAL_SEPARATORS = (",", ";", "|")
# Marks that may stand between two labels, or inside the name of one.
_POSSIBLE_SEPARATOR = regex.compile(r"(?<=[\w.)])\s*+[^\w\s.'’()-]++\s*+(?=\w)|\s++")
_NO, _YES = ("0", "0.", "0.0", "false"), ("1", "1.", "1.0", "true")
_FLAGS = dict.fromkeys(_NO, False) | dict.fromkeys(_YES, True)
_LISTED = "columns of 0 and 1"  # The log shows this name for the field that gathers them.
_PLAIN_COLUMNS = 3  # A table with no notes has at most an id and two texts.


class MultilabelConfig(WeightedConfig):
    threshold: float = Field(default=0.5, gt=0, lt=1)
    separator: str | None = Field(default=None, min_length=1)
    """Between the labels in one cell. By default, a comma, a semicolon or a bar."""


class LabelListReader(ExampleReader):
    """A row lists the labels that apply, or has a flag, 0 or 1, for every label.

    The flags are a list in one cell, or each has a column. Either way they become a list of labels.
    """

    usual_columns = UsualColumns(labels=("labels", "label", "tags", "categories"))

    def __init__(self, spec: TaskSpec, options: RecordOptions, labelled: bool):
        super().__init__(spec, options, labelled)
        separator = MultilabelConfig.stored_in(spec).separator
        self._separators = (separator,) if separator else _USUAL_SEPARATORS
        self._separators_seen: set[str] = set()
        self._may_ask_for_separator = not (separator or spec.labels or spec.legacy_labels)
        self._possible_separators: dict[str, tuple[str, str]] = {}
        """Each with the first label that has it, and where that is."""
        self._has_several = False
        """Whether any cell has yet been split into several labels."""
        self._flagged: Names = spec.labels
        """The labels that flags stand for, in order. The first source with flags fixes them."""

    def read(self, sources: Iterable[str]) -> Iterator[Example]:
        yield from super().read(sources)
        for mark, (label, where) in self._possible_separators.items():
            # Once cells are seen to be split in a usual way, other marks belong to the names.
            if mark == "#" or not self._has_several:
                raise InputError(
                    f"{where}: is {label!r:.60} one label, or several? If several, set"
                    f" task.separator='{mark}'. If one, set task.separator to what separates"
                    f" labels, such as '{min(self._separators_seen, default=',')}'."
                )

    def declared_labels(self, source: str) -> Names:
        return super().declared_labels(source) or self._flagged

    def records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        records, options = super().records(source)
        sample = sample_of(records)
        records = itertools.chain(sample, records)
        if not sample:
            return records, options
        column = self._column_of_lists(sample[0], options)
        has_flag_columns = self._flagged and set(sample[0].fields) >= set(self._flagged)
        if has_flag_columns and not options.label_column:
            return map(self._from_columns, records), options.replace(label_column=_LISTED)
        if not self.labelled:
            return records, options
        count = self._count_flags(sample, column) if column else 0
        if column and count:
            self._flagged = self._flagged or tuple(map(str, range(count)))
            listed = (self._from_list(record, column) for record in records)
            return listed, options.replace(label_column=column)
        flags = () if column else _columns_of_flags(sample)
        if not flags:
            return records, options
        if missing := [name for name in self._flagged if name not in flags]:
            raise InputError(
                f"{sample[0].where}: the label {missing[0]!r:.60} has no column of 0 and 1. Those"
                f" that have are {', '.join(flags[:20])}."
            )
        if not self.spec.legacy_labels:
            _check_all_are_labels(flags, sample)
        self._flagged = flags
        return map(self._from_columns, records), options.replace(label_column=_LISTED)

    def _column_of_lists(self, record: Record, options: RecordOptions) -> str | None:
        names = list(record.fields)
        if options.label_column and self.labelled:
            return names[choose_column(names, options.label_column, record.where)]
        known = filter(None, (self.spec.columns.label_column, *self.usual_columns.labels))
        if found := find_column(names, list(known)):
            return names[found[0]]
        lists = [name for name, cell in record.fields.items() if _holds_flags(cell)]
        return lists[0] if len(lists) == 1 else None

    def _count_flags(self, sample: Sequence[Record], column: str) -> int:
        """How many flags a cell lists, or 0 if the cells list labels."""
        cells = [self._split(record.fields.get(column), record.where) for record in sample]
        if not all(_holds_flags(cell) for cell in cells if cell):
            return 0
        # Among more labels than two, [0, 1] names the first two.
        count = max(map(len, cells))
        return 0 if count == 2 and len(self._flagged) > 2 else count

    def _from_columns(self, record: Record) -> Record:
        others = {key: value for key, value in record.fields.items() if key not in self._flagged}
        hint = " If it is no label, name those that are as task.labels."
        listed = [
            name
            for name in (self._flagged if self.labelled else ())
            if _flag(record.fields.get(name), f"{record.where}: the column '{name}'", hint)
        ]
        return Record(record.where, others | {_LISTED: listed})

    def _from_list(self, record: Record, column: str) -> Record:
        flags = self._split(record.fields.get(column), record.where)
        if len(flags) != len(self._flagged):
            raise InputError(
                f"{record.where}: expected a 0 or 1 for each of {len(self._flagged)} labels, not"
                f" {len(flags)} value(s)."
            )
        where = f"{record.where}: each item of the list"
        numbers = range(len(flags))  # These stand for labels that have no names.
        labels = numbers if self._flagged == tuple(map(str, numbers)) else self._flagged
        listed = itertools.compress(labels, [_flag(flag, where) for flag in flags])
        return Record(record.where, record.fields | {column: list(listed)})

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Names:
        listed = self._split(value, record.where)
        names = tuple(one_label(name, record.where, self.listed_labels) for name in listed)
        if len(set(names)) < len(names):
            raise InputError(
                f"{record.where}: {value!r:.60} repeats a label. Either list the labels that"
                " apply, or give every row a 0 or 1 for each label."
            )
        return names

    def _split(self, value: object, where: str) -> Sequence[object]:
        if isinstance(value, list):
            return value
        if isinstance(value, dict):
            raise InputError(f"{where}: expected a list of labels, not {value!r:.60}.")
        cell = "" if value is None else str(value).strip()
        if cell[:1] + cell[-1:] in ("[]", "()", "{}"):  # pandas writes lists so in a CSV file.
            listed = as_list(f"[{cell[1:-1]}]")
            if listed is not None:
                return listed
            flags = cell[1:-1].replace(",", " ").split()
            if _holds_flags(flags):
                return flags
            if cell.startswith("["):
                raise InputError(f"{where}: {cell!r:.60} is not a list of labels.")
        self._separators_seen |= {mark for mark in self._separators if mark in cell}
        if len(self._separators_seen) > 1:
            marks = " or ".join(map(repr, sorted(self._separators_seen)))
            raise InputError(f"{where}: is it {marks} that separates labels? Set task.separator.")
        parts = cell.split(min(self._separators_seen)) if self._separators_seen else [cell]
        if not self.spec.legacy_labels:
            parts = [line for part in parts for line in part.splitlines()]
        parts = [part.strip() for part in parts if part.strip()]
        self._has_several |= len(parts) > 1
        if self._may_ask_for_separator:
            for part in parts:
                for mark in _POSSIBLE_SEPARATOR.findall(part):
                    self._possible_separators.setdefault(mark.strip() or mark[0], (part, where))
        return parts


def _as_flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().lower())


def _flag(value: object, holder: str, hint: str = "") -> bool:
    flag = _as_flag(value)
    if flag is None:
        raise InputError(f"{holder} must hold 0 or 1, not {value!r:.60}.{hint}")
    return flag


def _holds_flags(cell: object) -> bool:
    return isinstance(cell, list) and len(cell) > 1 and None not in map(_as_flag, cell)


def _columns_of_flags(sample: Sequence[Record]) -> Names:
    """Those that mostly hold 0 or 1, if there are several. A stray cell is refused later."""

    def holds_flags(name: str) -> bool:
        flags = [_as_flag(record.fields.get(name)) for record in sample]
        return flags.count(None) < len(flags) / 2

    found = tuple(filter(holds_flags, sample[0].fields))
    return found if len(found) > 1 else ()


def _check_all_are_labels(flags: Names, sample: Sequence[Record]) -> None:
    """A note on a row, such as `is_unclear`, may be a flag too, and must not pass for a label.

    Flags are all labels if they stand together, are written alike, and the table has no notes.
    """
    names = list(sample[0].fields)
    first = names.index(flags[0])
    are_together = tuple(names[first : first + len(flags)]) == flags
    cells = [str(record.fields.get(name)).strip().lower() for record in sample for name in flags]
    are_alike = len({cell.isalpha() for cell in cells if cell in _FLAGS}) == 1
    others = [name for name in names if name not in flags and name.strip()]
    if not (are_together and are_alike and len(others) <= _PLAIN_COLUMNS):
        raise InputError(
            f"{sample[0].where}: which of the columns of 0 and 1 are labels? List them, as in"
            f" task.labels=[{','.join(flags[:100])}], without any that are not."
        )
