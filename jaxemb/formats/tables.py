"""One column of a CSV, TSV, JSON Lines or Parquet file, as people really save them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from jaxemb.errors import InputError, first_line, suggestion
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, parse_json_object

_USUAL_COLUMNS = ("text", "sentence")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how far down a header may be
_LOOKAHEAD = 10_000  # lines that decide whether a TSV file's quotes are text

Row = tuple[int, list[str]]  # a line number, and the cells of the row that starts there


def _find(names: Sequence[str], column: str | None) -> list[int]:
    """Where a column is: by its exact name, or failing that whatever its case and padding."""
    for wanted in [column] if column else _USUAL_COLUMNS:
        exact = [index for index, name in enumerate(names) if name == wanted]
        loose = wanted.strip().casefold()
        found = exact or [i for i, name in enumerate(names) if name.strip().casefold() == loose]
        if found:
            return found
    return []


def choose_column(names: Sequence[str], column: str | None, source: str) -> int:
    found = _find(names, column)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{source}: {len(found)} columns are named '{names[found[0]]}'.")
    raise _no_column(names, column, source)


def _no_column(names: Sequence[str], column: str | None, source: str) -> InputError:
    listed = ", ".join(f"{name!r:.40}" for name in names[:20])
    if column:
        return InputError(
            f"{source}: no column '{column}' among {listed}.{suggestion(column, names)}"
        )
    return InputError(
        f"{source}: which of the columns {listed} holds the text?"
        " Name it with --column (in a config, data.column)."
    )


def as_text(value: Any, source: str) -> str | list[str]:
    """A cell as a string or a word list. A missing value is an empty text."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        return value
    if isinstance(value, bytes):
        try:
            value = value.decode("utf-8")
        except UnicodeDecodeError:
            raise InputError(f"{source}: the bytes are not UTF-8 text.") from None
    if value is not None and not isinstance(value, str):
        raise InputError(f"{source}: expected a string or a list of words, not {value!r:.60}.")
    if len(value or "") > MAX_LINE_CHARACTERS:
        raise InputError(f"{source}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters.")
    return value or ""


def read_json_lines(
    lines: Iterable[str], name: str, column: str | None
) -> Iterator[str | list[str]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            source = f"{name}, line {number}"
            record = parse_json_object(line, source)
            keys = list(record)
            yield as_text(record[keys[choose_column(keys, column, source)]], source)


def read_parquet(path: epath.PathLike, column: str | None) -> Iterator[str | list[str]]:
    import pyarrow.parquet

    try:
        with epath.Path(path).open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            names = table.schema_arrow.names
            chosen = names[choose_column(names, column, str(path))]
            batches = table.iter_batches(1024, columns=[chosen])
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield as_text(value, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}.") from None


def read_delimited(
    lines: Iterable[str], name: str, column: str | None, usual_delimiter: str
) -> Iterator[str]:
    """A column by its name in the header, or by its number from 1 in a table with no header."""
    numbered = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(lines, 1))
    head = list(itertools.islice(numbered, _TITLE_ROWS))
    if not head:
        return
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual_delimiter)
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0][1]):  # Excel's own hint
        head, delimiters = head[1:], [declared[1]]
    delimiter, body, index, width = _layout(head, delimiters, name, column)
    for number, cells in _rows(itertools.chain(head[body:], numbered), delimiter, name):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) <= index or (width and any(cell.strip() for cell in cells[width:])):
            raise InputError(
                f"{name}, line {number}: {len(cells)} cell(s), but expected {width or index + 1}."
                f" A text that holds {delimiter!r} must be in double quotes."
            )
        yield cells[index]


def _layout(
    head: list[tuple[int, str]], delimiters: list[str], name: str, column: str | None
) -> tuple[str, int, int, int | None]:
    """The delimiter, the first line of data, the column's index and the header's width."""
    lines = [line for _, line in head]
    tables = {delimiter: [_cells(line, delimiter) for line in lines] for delimiter in delimiters}
    headers = [
        (delimiter, row, cells)
        for delimiter, table in tables.items()
        for row, cells in enumerate(table)
        if _find(cells, column)
    ]
    if headers:
        # A title that happens to be the column's name is narrower than the real header.
        delimiter, row, cells = min(headers, key=lambda found: (len(found[2]) == 1, found[1]))
        if len(cells) == 1:  # in a table of one column, a comma can only be text
            delimiter = "\t"
        return delimiter, row + 1, choose_column(cells, column, name), len(cells)
    delimiter = max(tables, key=lambda key: min(map(len, filter(None, tables[key])), default=0))
    if column and column.isdecimal() and int(column) > 0:
        return delimiter, 0, int(column) - 1, None
    raise _no_column(max(tables[delimiter], key=len, default=[]), column, name)


def _cells(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _rows(lines: Iterator[tuple[int, str]], delimiter: str, name: str) -> Iterator[Row]:
    for number, line in lines:
        if '"' not in line:
            yield number, line.split(delimiter)
            continue
        # The first quote: from here on, the file either quotes its cells or it does not.
        ahead = [line, *(text for _, text in itertools.islice(lines, _LOOKAHEAD))]
        rest = itertools.chain(ahead, (text for _, text in lines))
        if delimiter == "\t" and _quotes_are_text("\n".join(ahead)):
            yield from enumerate((text.split("\t") for text in rest), number)
        else:
            yield from _quoted_rows(rest, number, delimiter, name)


_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')


def _quotes_are_text(sample: str) -> bool:
    """Spreadsheets put any cell with a quote in quotes. Data sets such as GLUE's do not."""
    return '"' in _QUOTED_CELL.sub("", sample)


def _quoted_rows(lines: Iterable[str], first: int, delimiter: str, name: str) -> Iterator[Row]:
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=delimiter, strict=True, skipinitialspace=True)
    number = first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{name}, line {number}: the quotes do not pair up ({error})."
            ' Inside a quoted cell, write a quote as "".'
        ) from None
