"""Excel workbooks. A sheet is read as the CSV file that Excel would save it as."""

import datetime
import functools
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from jaxemb.errors import InputError, warn
from jaxemb.formats.decoding import (
    MAX_WHOLE_BYTES,
    TextFile,
    open_bytes,
    parser_errors,
    read_errors,
)
from jaxemb.formats.readers.file_format import FileFormat, Request, Row, drop_empty_end, format_flag
from jaxemb.formats.readers.tables.headers import find_header, find_named_row
from jaxemb.formats.readers.tables.table_records import sample_of, table_records
from jaxemb.formats.records import Record, each_row, quoted_list

_MAX_ROWS = 1 << 20  # Excel's own limit
_HINT = " Save it again as .xlsx, with no password, or as CSV."


class _Uncomputed(str):
    """A formula with no value. pandas stores any text that begins with "=" as one."""


class _Workbook:
    """openpyxl gives a cell's formula or its saved value, and so a file is opened once for each."""

    def __init__(self, file: TextFile):
        self.name = file.name
        with read_errors(file.name), open_bytes(file.path) as stream:
            self._packed = stream.read(MAX_WHOLE_BYTES + 1)
        self._check_size(len(self._packed))
        with parser_errors(file.name, "an Excel workbook", _HINT):
            self._archive = zipfile.ZipFile(io.BytesIO(self._packed))
            self._check_size(sum(part.file_size for part in self._archive.infolist()))
            self.formulas = self._load(data_only=False)

    def _check_size(self, size: int) -> None:
        if size > MAX_WHOLE_BYTES:
            raise InputError(
                f"{self.name} unpacks to more than the limit of {MAX_WHOLE_BYTES:,} bytes."
                " Save it as CSV."
            )

    @functools.cached_property
    def values(self) -> Any:
        return self._load(data_only=True)

    @functools.cached_property
    def was_computed(self) -> bool:
        """A library that cannot compute saves a 0 for each formula, and says so with this flag."""
        return b'fullCalcOnLoad="1"' not in self._archive.read("xl/workbook.xml")

    def _load(self, data_only: bool) -> Any:
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # about styles
            book = openpyxl.load_workbook(io.BytesIO(self._packed), True, data_only=data_only)
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
        return book

    def rows(self, title: str) -> Iterator[Row]:
        """The rows up to the last that holds something, each without the empty cells at its end."""
        saved_rows = None  # which are read only from the first formula on
        last = 0
        with parser_errors(self.name, "an Excel workbook", _HINT):
            for number, row in enumerate(self.formulas[title].iter_rows(), 1):
                if number > _MAX_ROWS:
                    raise InputError(f"{self.name} is past Excel's limit of {_MAX_ROWS:,} rows.")
                if saved_rows is None and any(cell.data_type == "f" for cell in row):
                    saved_rows = self.values[title].iter_rows(min_row=number)
                saved = next(saved_rows) if saved_rows else row
                cells = [self._cell(*both) for both in zip(row, saved, strict=True)]
                if drop_empty_end(cells):
                    yield from (Row(empty, []) for empty in range(last + 1, number))
                    yield Row(number, cells)
                    last = number

    def _cell(self, written: Any, saved: Any) -> str:
        if written.data_type == "f":
            is_missing = saved.value is None and saved.data_type == "n"
            is_placeholder = saved.value == 0 and not self.was_computed
            if is_missing or is_placeholder or saved.value == "#NAME?":
                return _Uncomputed(getattr(written.value, "text", written.value))
        return _as_cell(saved.value)


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    workbook = _Workbook(file)
    sheet = _choose_sheet(workbook, request, file.name)
    rows = itertools.dropwhile(lambda row: not row.cells, workbook.rows(sheet))
    sample = sample_of(rows)
    header = find_header(sample, request, file.name, "row")
    width = len(header.cells) if header else max((len(row.cells) for row in sample), default=0)
    below = sample[sample.index(header) + 1 :] if header else sample
    padded = (_padded(row, width) for row in itertools.chain(below, rows))
    records = table_records(header, padded, request, f"{file.name}, row")
    yield from each_row(_check_computed, records, request.on_bad)


def _padded(row: Row, width: int) -> Row:
    """A sheet does not store the empty cells at the end of a row."""
    if not row.cells and width != 1:  # In a table of one column, an empty row is an empty text.
        return row
    return Row(row.number, row.cells + [""] * (width - len(row.cells)))


def _check_computed(record: Record) -> Record:
    for cell in record.fields.values():
        if isinstance(cell, _Uncomputed):
            raise InputError(
                f"{record.where}: {cell!r:.60} is stored as a formula, and has no saved value. If"
                " it is one, open the workbook in Excel and save it. If it is a text, store it as"
                " text, or save the table as CSV."
            )
    return record


def _choose_sheet(workbook: _Workbook, request: Request, name: str) -> str:
    """The one that is named, or the only one that holds something, or that has a known header."""
    wanted = request.variant
    sheets = {sheet.title: sheet for sheet in workbook.formulas.worksheets}
    if wanted in sheets:
        return wanted
    visible = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
    filled = [title for title in visible if next(workbook.rows(title), None)]
    hint = f"Choose with {format_flag('xlsx:NAME')}."
    if wanted:
        raise InputError(
            f"{name}: no sheet {wanted!r:.40} among the sheets {quoted_list(filled)}. {hint}"
        )
    if not filled:
        raise InputError(f"{name} has no sheet with anything on it.")
    if len(filled) == 1:
        return filled[0]
    headers = {title: find_named_row(sample_of(workbook.rows(title)), request) for title in filled}
    headed = [title for title, index in headers.items() if index is not None]
    if len(headed) != 1:
        raise InputError(
            f"{name}: which holds the texts, of the sheets {quoted_list(filled)}? {hint}"
        )
    warn(f"{name}: only the sheet {headed[0]!r} has the columns, so only it is read.")
    return headed[0]


def _as_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):  # a carriage return is stored in this form
        return value.replace("_x000D_\n", "\n").replace("_x000D_", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value).removesuffix(".0")


XLSX = FileFormat("xlsx", _read, (".xlsx", ".xlsm"), variants=None)
