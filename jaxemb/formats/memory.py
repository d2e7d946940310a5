"""Tables in memory: DataFrames, lists of dicts, Hugging Face data sets and Arrow tables.

A job that reads files is given a table as a file of JSON Lines in the cache, under a hash of its
content. So worker processes can read it, and a run that goes on can tell whether it has changed.
None of those libraries is imported here: whoever made the table has done that.
"""

import datetime
import decimal
import enum
import hashlib
import itertools
import json
import math
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from jaxemb.cache import cache_folder, table_name, use_entry
from jaxemb.errors import InputError, suggestion
from jaxemb.formats.tables import USUAL_COLUMNS, as_text, find_column
from jaxemb.storage.paths import Name
from jaxemb.storage.writing import staged, writing


class _HasRows(Protocol):
    """DataFrames, data sets and Arrow tables have this much in common."""

    def __getitem__(self, key: Any, /) -> Any: ...
    def take(self, *arguments: Any, **options: Any) -> Any: ...


InMemory = _HasRows | Sequence[Mapping[str, Any]]
Data = Name | InMemory | Sequence[Name | InMemory]
"""What a user may give wherever files are read."""

Row = dict[str, Any]

_BATCH_ROWS = 1024
_TABLES, _SUFFIX, _CLASSES = "tables", ".jsonl", "classes.json"
_WRITTEN_AS_TEXT = (datetime.date, datetime.time, decimal.Decimal, uuid.UUID, os.PathLike)


def _is_a(value: object, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def _kind_of(value: object) -> str | None:
    if _is_a(value, "pandas", "DataFrame") or _is_a(value, "polars", "DataFrame"):
        return "DataFrame"
    if _is_a(value, "datasets", "Dataset", "IterableDataset"):
        return "Dataset"
    if _is_a(value, "pyarrow", "Table", "RecordBatch"):
        return "Arrow table"
    is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    return "list of dicts" if is_list else None


def is_table(value: object) -> bool:
    return _kind_of(value) is not None


def rows_of(table: Any) -> Iterator[Row]:
    """Each row, in JSON's types. A missing value is None, and a `ClassLabel` is its name."""
    name, classes = f"the {_kind_of(table)}", _classes_of(table)
    for number, row in enumerate(_raw_rows(table, name)):
        try:
            cells = {str(column): _plain(cell) for column, cell in row.items()}
        except RecursionError:
            raise InputError(f"{name}, row {number}: a cell is nested too deeply.") from None
        yield cells | {c: _named(cells[c], names) for c, names in classes.items() if c in cells}


def texts_of(table: Any, column: str | None = None) -> Iterator[str | list[str]]:
    """Each row's text: from the column named, or one with a usual name, or the only one."""
    name = f"the {_kind_of(table)}"
    rows = _raw_rows(table, name)
    if (first := next(rows, None)) is None:
        return
    key = list(first)[_text_column(list(map(str, first)), column, name)]
    for number, row in enumerate(itertools.chain([first], rows)):
        if key not in row:
            raise InputError(f"{name}, row {number}: there is no '{key}'.")
        yield as_text(_plain(row[key]), f"{name}, row {number}")


def _text_column(names: list[str], column: str | None, table: str) -> int:
    found = find_column(names, USUAL_COLUMNS if column is None else [str(column)])
    if len(found) == 1 or (column is None and len(names) == 1):
        return found[0] if found else 0
    listed = ", ".join(f"{name!r:.40}" for name in names[:20])
    if column is not None and not found:
        raise InputError(
            f"{table}: no column '{column}' among {listed}.{suggestion(str(column), names)}"
        )
    raise InputError(
        f"{table}: which of the columns {listed} holds the text? Name that column 'text', or give"
        " a list of its cells."
    )


def _raw_rows(table: Any, name: str) -> Iterator[Mapping[Any, Any]]:
    if _is_a(table, "pandas", "DataFrame"):
        _check_distinct(columns := list(table.columns), name)
        for cells in table.itertuples(index=False, name=None):
            yield dict(zip(columns, cells, strict=True))
    elif _is_a(table, "polars", "DataFrame"):
        yield from table.iter_rows(named=True)
    elif _is_a(table, "pyarrow", "Table", "RecordBatch"):
        _check_distinct(table.schema.names, name)
        for start in range(0, len(table), _BATCH_ROWS):
            yield from table.slice(start, _BATCH_ROWS).to_pylist()
    else:
        # A format only changes the cells' types, and may hide columns. A transform makes the rows.
        if _is_a(table, "datasets", "Dataset") and table.format["type"] != "custom":
            table = table.with_format(None)
        for number, row in enumerate(table):
            if not isinstance(row, Mapping):
                raise InputError(f"{name}, row {number}: expected a dict, not {row!r:.60}.")
            yield row


def _check_distinct(columns: Iterable[object], table: str) -> None:
    seen = set()
    for column in map(str, columns):
        if column in seen:
            raise InputError(f"{table}: two columns are named '{column}'. Rename one.")
        seen.add(column)


def _plain(cell: Any) -> Any:
    """What has no JSON form becomes a note of its type, which a reader refuses if it is used."""
    if isinstance(cell, enum.Enum):
        return _plain(cell.value)
    if hasattr(cell, "tolist"):  # NumPy's and torch's arrays and numbers
        cell = cell.tolist()
    if cell is None or isinstance(cell, str | int):
        return cell
    if isinstance(cell, float):
        return None if math.isnan(cell) else cell
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    if isinstance(cell, set | frozenset):
        return sorted(map(_plain, cell), key=str)
    if isinstance(cell, Mapping):
        return {str(key): _plain(part) for key, part in cell.items()}
    if (pandas := sys.modules.get("pandas")) and (cell is pandas.NA or cell is pandas.NaT):
        return None
    if isinstance(cell, bytes) and (text := cell.decode(errors="replace")).encode() == cell:
        return text
    return str(cell) if isinstance(cell, _WRITTEN_AS_TEXT) else {"type": type(cell).__name__}


def _classes_of(table: Any) -> dict[str, list[str]]:
    """The names of each column that is a `ClassLabel`, or a list of them."""
    is_data_set = _is_a(table, "datasets", "Dataset", "IterableDataset")
    classes = {}
    for column, declared in ((table.features or {}) if is_data_set else {}).items():
        feature = getattr(declared, "feature", declared)
        if _is_a(feature, "datasets", "ClassLabel"):
            classes[column] = list(feature.names)
    return classes


def _named(cell: Any, names: Sequence[str]) -> Any:
    if isinstance(cell, list):
        return [_named(part, names) for part in cell]
    if not isinstance(cell, int) or cell >= len(names):
        return cell
    return names[cell] if cell >= 0 else None  # test sets hide their labels as -1


def as_sources(value: object, role: str = "") -> list[str]:
    """Names, paths and tables, alone or in a list, as names that `find_sources` takes.

    `role`, such as "data.eval", tells a table from others in messages.
    """
    is_one = isinstance(value, str | bytes | os.PathLike | Mapping) or is_table(value)
    is_one = is_one or _is_a(value, "pandas", "Series") or not isinstance(value, Iterable)
    return [_as_source(each, role) for each in ([value] if is_one else value)]  # type: ignore[attr-defined]


def _as_source(value: object, role: str) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, int):  # a folder such as 2024
        return str(value)
    if is_table(value):
        return _store(value, f"{_kind_of(value)} in {role}" if role else f"{_kind_of(value)}")
    cure = ""
    if isinstance(value, Mapping):
        cure = " If it holds splits, choose one. If it holds columns, make it a DataFrame."
    elif _is_a(value, "pandas", "Series"):
        cure = " Make it a table, as in column.to_frame('text')."
    raise InputError(
        "Expected a file's name, a DataFrame, a list of dicts or a Dataset, not"
        f" {type(value).__name__}.{cure}"
    )


def _store(table: object, name: str) -> str:
    """The file's name says what the table was, and its folder's is the hash."""
    classes = json.dumps(_classes_of(table))
    digest, file = hashlib.sha256(f"{name}{classes}".encode()), f"{name}{_SUFFIX}"
    with writing(cache_folder(_TABLES)):
        # The hash is known only once the rows have been read, which an iterable allows only once.
        draft = use_entry(_TABLES, uuid.uuid4().hex)
        with staged(draft) as folder:
            folder.mkdir()
            (folder / _CLASSES).write_text(classes)
            with (folder / file).open("wb") as lines:
                for row in rows_of(table):
                    text = json.dumps(row, ensure_ascii=False)
                    digest.update(line := f"{text}\n".encode(errors="backslashreplace"))
                    lines.write(line)
                if not lines.tell():
                    raise InputError(f"The {name} has no rows.")
        path = use_entry(_TABLES, digest.hexdigest()[:32])
        try:
            draft.rename(path)
        except OSError:  # it is there already
            if not (path / file).exists():
                raise
            shutil.rmtree(draft)
    return str(path / file)


def class_names(source: str, column: str) -> tuple[str, ...]:
    """In order, the names of a column that was a `ClassLabel`. For any other, none."""
    if not table_name(source):
        return ()
    return tuple(json.loads(Path(source).with_name(_CLASSES).read_bytes()).get(column, ()))
