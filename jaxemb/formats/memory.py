"""Inputs that are in memory: lists, DataFrames, Hugging Face data sets and Arrow tables.

They are read where they are, and never copied to a disk. None of those libraries is imported
here: whoever made the table has done that.
"""

import contextlib
import datetime
import decimal
import enum
import functools
import hashlib
import json
import math
import os
import re
import sys
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from jaxemb.errors import InputError
from jaxemb.formats.readers.file_format import Request
from jaxemb.formats.records import Record, check_distinct
from jaxemb.formats.texts import Words, as_input

_BATCH_ROWS = 1024
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, decimal.Decimal, uuid.UUID, os.PathLike)
_HASHED_NAME = re.compile(r"<the [^,]+, [0-9a-f]{16}>")

HASHED: "weakref.WeakValueDictionary[str, MemorySource]" = weakref.WeakValueDictionary()
"""The tables that configs hold, by name. A config that is copied keeps only the names."""


class MemorySource(str):
    """A table or a list, under a name, so that it can go wherever the name of a file goes."""

    content: Any
    is_table: bool
    """If not, it holds bare strings, word lists or pairs."""
    description: str
    """What messages call it, such as "DataFrame in data.train"."""

    def __new__(cls, content: Any, role: str = "", name: str | None = None) -> Self:
        kind = _kind_of(content) or "list"
        description = f"{kind} in {role}" if role else kind
        source = super().__new__(cls, name or f"the {description}")
        source.content = content
        source.is_table = is_table(content)
        source.description = description
        return source

    def __deepcopy__(self, _: object) -> Self:
        return self

    def with_hash(self, role: str) -> "MemorySource":
        """A copy with its content's hash in its name, so that a stored config shows a change."""
        if _HASHED_NAME.fullmatch(self):
            return self
        content = self.content if self.is_table else list(self.content)
        digest, size = MemorySource(content, role).hash_and_size
        if not size:
            raise InputError(f"The {self.description} in {role} has no rows.")
        hashed = MemorySource(content, role, f"<the {self.description} in {role}, {digest[:16]}>")
        hashed.hash_and_size = digest, size
        return HASHED.setdefault(str(hashed), hashed)

    @functools.cached_property
    def hash_and_size(self) -> tuple[str, int]:
        """The hash and the size in bytes of the rows as JSON Lines. Stored runs hold both."""
        digest = hashlib.sha256(f"{self.description}{json.dumps(self.classes)}".encode())
        size = 0
        for item in self.items():
            row = json.dumps(item if isinstance(item, dict) else _as_json(item), ensure_ascii=False)
            line = f"{row}\n".encode(errors="backslashreplace")
            digest.update(line)
            size += len(line)
        return digest.hexdigest(), size

    @functools.cached_property
    def classes(self) -> dict[str, list[str]]:
        """The names in each column that is a Hugging Face `ClassLabel`, or a list of them."""
        if _kind_of(self.content) != "Dataset":
            return {}
        classes = {}
        for column, declared in (self.content.features or {}).items():
            feature = getattr(declared, "feature", declared)
            if is_a(feature, "datasets", "ClassLabel"):
                classes[column] = list(feature.names)
        return classes

    def where(self, number: int) -> str:
        """Rows count from 0, as `iloc` counts them."""
        return f"the {self.description}, {'row' if self.is_table else 'item'} {number}"

    def items(self) -> Iterator[Any]:
        """Each row as a dict in JSON's types, and any other item of a list as it is."""
        for number, item in enumerate(_items_of(self.content, self)):
            yield self._row(item, item, number) if isinstance(item, Mapping) else item

    def rows_as_given(self) -> Iterator[dict[str, Any]]:
        """Of a table, with its cells in their own types."""
        return map(dict, _items_of(self.content, self))

    def records(self, request: Request) -> Iterator[Record]:
        """As `FileFormat.read`. A bare text or pair is given the columns that are asked for."""
        text_column = request.column or "text"
        pair_column = request.pair_column or "text_pair"
        unused: set[Any] | None = None
        lone_column = None
        for number, item in enumerate(_items_of(self.content, self)):
            where = self.where(number)
            if not isinstance(item, Mapping):
                text, pair = as_input(item, where, pairs=isinstance(item, tuple) or None)
                second = {} if pair is None else {pair_column: pair}
                yield Record(where, {text_column: text, **second})
                continue
            if unused is None:  # The first row decides which columns are read.
                names = list(map(str, item))
                # There is no header to be in doubt about, so a lone column is the text by any name.
                lone_column = names[0] if len(names) == 1 and not request.needs_columns else None
                used = names if lone_column else request.choose(names)
                unused = {column for column in item if str(column) not in used}
            fields = self._row(item, [column for column in item if column not in unused], number)
            if lone_column and list(fields) == [lone_column]:
                fields = {text_column: fields[lone_column]}
            yield Record(where, fields)

    def _row(self, row: Mapping[Any, Any], columns: Iterable[Any], number: int) -> dict[str, Any]:
        """A missing value is None, and a `ClassLabel` is its name."""
        try:
            cells = {str(column): _as_json(row[column]) for column in columns}
        except RecursionError:
            raise InputError(f"{self.where(number)}: a cell is nested too deeply.") from None
        for column in cells.keys() & self.classes.keys():
            cells[column] = _class_name(cells[column], self.classes[column])
        return cells


def check_still_there(name: str) -> None:
    """Refuse the name of a table that is gone, as in a config from an earlier process."""
    if _HASHED_NAME.fullmatch(name):
        raise InputError(
            f"{name} stands for a table that was given from Python, and is no longer in memory."
            " Give that table again."
        )


def class_names(source: str, column: str) -> tuple[str, ...]:
    """In order, the names of a column that is a `ClassLabel`. For any other, none."""
    return tuple(source.classes.get(column, ())) if isinstance(source, MemorySource) else ()


def is_table(value: object) -> bool:
    return _kind_of(value) is not None


def is_a(value: object, library: str, *classes: str) -> bool:
    """As `isinstance`, without importing the library."""
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def _kind_of(value: object) -> str | None:
    if is_a(value, "pandas", "DataFrame") or is_a(value, "polars", "DataFrame"):
        return "DataFrame"
    if is_a(value, "datasets", "Dataset", "IterableDataset"):
        return "Dataset"
    if is_a(value, "pyarrow", "Table", "RecordBatch"):
        return "Arrow table"
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    return "list of dicts" if is_list else None


def _items_of(table: Any, name: str) -> Iterator[Any]:
    if is_a(table, "pandas", "DataFrame"):
        columns = list(table.columns)
        check_distinct(map(str, columns), name)
        for cells in table.itertuples(index=False, name=None):
            yield dict(zip(columns, cells, strict=True))
    elif is_a(table, "polars", "DataFrame"):
        yield from table.iter_rows(named=True)
    elif is_a(table, "pyarrow", "Table", "RecordBatch"):
        check_distinct(table.schema.names, name)
        for start in range(0, len(table), _BATCH_ROWS):
            yield from table.slice(start, _BATCH_ROWS).to_pylist()
    else:
        # A format only changes the cells' types, and may hide columns. A transform makes the rows.
        if is_a(table, "datasets", "Dataset") and table.format["type"] != "custom":
            table = table.with_format(None)
        yield from table


def _as_json(cell: Any) -> Any:
    """A cell in JSON's types. Any other object becomes a dict, which is refused as a text."""
    if isinstance(cell, enum.Enum):
        return _as_json(cell.value)
    if hasattr(cell, "tolist"):  # NumPy's and torch's arrays and numbers
        cell = cell.tolist()
    if cell is None or isinstance(cell, str | int | Words):
        return cell
    if isinstance(cell, float):
        return None if math.isnan(cell) else cell
    if isinstance(cell, list | tuple):
        return list(map(_as_json, cell))
    if isinstance(cell, set | frozenset):
        return sorted(map(_as_json, cell), key=str)
    if isinstance(cell, Mapping):
        return {str(key): _as_json(part) for key, part in cell.items()}
    pandas = sys.modules.get("pandas")
    if pandas and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if isinstance(cell, bytes):
        with contextlib.suppress(UnicodeDecodeError):
            return cell.decode()
    return str(cell) if isinstance(cell, _WRITTEN_AS_TEXT) else {"type": type(cell).__name__}


def _class_name(cell: Any, names: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [_class_name(part, names) for part in cell]
    if not isinstance(cell, int) or cell >= len(names):
        return cell
    return names[cell] if cell >= 0 else None  # test sets hide their labels as -1
