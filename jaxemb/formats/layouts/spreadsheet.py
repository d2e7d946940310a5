"""Excel workbooks. A sheet is read as the CSV file that Excel would save it as."""

import contextlib
import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from jaxemb.errors import InputError, JaxembError, first_line, warn
from jaxemb.formats.decoding import MAX_WHOLE_BYTES, TextFile, open_bytes, reading
from jaxemb.formats.layouts.base import Layout, Request, Row, format_flag
from jaxemb.formats.layouts.grids import grid_records, sample_of
from jaxemb.formats.layouts.headers import find_header, named_row
from jaxemb.formats.tables import Record

_MAX_ROWS = 1 << 20  # Excel's own limit


def _read(file: TextFile, request: Request) -> Iterator[Record]:
    rows = _rows(_choose_sheet(_open(file), request, file.name), file.name)
    rows = itertools.dropwhile(lambda row: not row.cells, rows)
    sample = sample_of(rows)
    header = find_header(sample, request, file.name, "row")
    # A sheet does not store the empty cells at the end of a row.
    width = len(header.cells) if header else max((len(row.cells) for row in sample), default=0)
    below = sample[sample.index(header) + 1 :] if header else sample
    padded = (
        Row(number, cells + [""] * (width - len(cells)) if cells or width == 1 else cells)
        for number, cells in itertools.chain(below, rows)
    )
    yield from grid_records(header, padded, request, f"{file.name}, row")


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except JaxembError:
        raise
    except Exception as error:  # openpyxl has no error type of its own
        raise InputError(
            f"Cannot read {name} as an Excel workbook: {first_line(error)}. Save it again as"
            " .xlsx, with no password, or as CSV."
        ) from None


def _open(file: TextFile) -> Any:
    import openpyxl

    with reading(file.name), open_bytes(file.path) as stream:
        packed = stream.read(MAX_WHOLE_BYTES + 1)
    too_large = InputError(
        f"{file.name} unpacks to more than the limit of {MAX_WHOLE_BYTES:,} bytes. Save it as CSV."
    )
    if len(packed) > MAX_WHOLE_BYTES:
        raise too_large
    with _explained(file.name), warnings.catch_warnings(action="ignore"):  # about styles
        parts = zipfile.ZipFile(io.BytesIO(packed)).infolist()
        if sum(part.file_size for part in parts) > MAX_WHOLE_BYTES:
            raise too_large
        return openpyxl.load_workbook(io.BytesIO(packed), read_only=True, data_only=True)


def _choose_sheet(workbook: Any, request: Request, name: str) -> Any:
    """The one that is named, or the only one that holds something, or that has a known header."""
    wanted = request.variant
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    if wanted in sheets:
        return sheets[wanted]
    filled = [
        title
        for title, sheet in sheets.items()
        if sheet.sheet_state == "visible" and next(_rows(sheet, name), None)
    ]
    if not wanted and len(filled) > 1:
        headed = [title for title in filled if _has_header(sheets[title], request, name)]
        if len(headed) == 1:
            warn(f"{name}: only the sheet {headed[0]!r} has the columns, so only it is read.")
            return sheets[headed[0]]
    if wanted or len(filled) > 1:
        question = f"no sheet {wanted!r:.40} among" if wanted else "which holds the texts, of"
        listed = ", ".join(f"{title!r:.40}" for title in filled[:20])
        raise InputError(
            f"{name}: {question} the sheets {listed}{'.' if wanted else '?'}"
            f" Choose with {format_flag('xlsx:NAME')}."
        )
    if not filled:
        raise InputError(f"{name} has no sheet with anything on it.")
    return sheets[filled[0]]


def _has_header(sheet: Any, request: Request, name: str) -> bool:
    return not request.is_numbered and named_row(sample_of(_rows(sheet, name)), request) is not None


def _rows(sheet: Any, name: str) -> Iterator[Row]:
    """Up to the last one that holds something, each without the empty cells at its end."""
    sheet.reset_dimensions()  # some programs state them wrongly, which would hide rows
    last = 0
    with _explained(name):
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > _MAX_ROWS:
                raise InputError(f"{name} has more than Excel's limit of {_MAX_ROWS:,} rows.")
            cells = ["" if value is None else _as_cell(value) for value in values]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield from (Row(empty, []) for empty in range(last + 1, number))
                yield Row(last := number, cells)


def _as_cell(value: object) -> str:
    if isinstance(value, str):  # a carriage return is stored in this form
        return value.replace("_x000D_\n", "\n").replace("_x000D_", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value).removesuffix(".0")


XLSX = Layout("xlsx", _read, (".xlsx", ".xlsm"), variants=None)
