"""The rows of a CSV, TSV, JSON Lines or Parquet file, as people really save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxemb.errors import InputError, first_line, suggestion
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, OnBadRow, parse_json_object, refuse
from jaxemb.storage.paths import Name, open_binary, storage_failure

USUAL_COLUMNS = ("text", "sentence")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20  # how far down a header may be
_LOOKAHEAD = 10_000  # lines that decide whether a TSV file's quotes are text

T = TypeVar("T")
Raw = TypeVar("Raw")
Row = tuple[int, list[str]]  # a line number, and the cells of the row that starts there


class Record(NamedTuple):
    where: str
    """The file and the line, for messages."""
    fields: dict[str, Any]
    places: Sequence[str] = ()
    """Where each word was, if it had a line of its own."""


class Delimited(NamedTuple):
    header: list[str] | None
    rows: Iterator[Row]
    delimiter: str


def find_column(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where the first wanted column is: by its exact name, or whatever its case and padding."""
    for column in wanted:
        exact = [index for index, name in enumerate(names) if name == column]
        loose = column.strip().casefold()
        found = exact or [i for i, name in enumerate(names) if name.strip().casefold() == loose]
        if found:
            return found
    return []


def is_number(column: str | None) -> bool:
    return bool(column and column.isdecimal() and int(column) > 0)


def choose_column(names: Sequence[str], column: str | None, source: str) -> int:
    found = find_column(names, [column] if column else USUAL_COLUMNS)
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


def as_text(value: object, source: str) -> str | list[str]:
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


def each_row(read: Callable[[Raw], T], rows: Iterable[Raw], on_bad: OnBadRow) -> Iterator[T]:
    for row in rows:
        try:
            found = read(row)
        except InputError as error:
            on_bad(error)
        else:
            yield found


def json_records(lines: Iterable[str], name: str, on_bad: OnBadRow = refuse) -> Iterator[Record]:
    def parse(row: tuple[int, str]) -> Record:
        where = f"{name}, line {row[0]}"
        return Record(where, parse_json_object(row[1], where))

    return each_row(parse, (row for row in enumerate(lines, 1) if row[1].strip()), on_bad)


def parquet_records(
    path: Name, choose: Callable[[list[str]], list[str]] = list
) -> Iterator[Record]:
    """Reads only the columns that `choose` picks from the names."""
    import pyarrow.parquet

    try:
        with open_binary(path) as file:
            table = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)
            batches = table.iter_batches(1024, columns=choose(table.schema_arrow.names))
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except Exception as error:
        if not isinstance(error, pyarrow.ArrowException) and not storage_failure(error):
            raise
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}.") from None


def text_of(record: Record, column: str | None) -> str | list[str]:
    names = list(record.fields)
    return as_text(record.fields[names[choose_column(names, column, record.where)]], record.where)


def read_delimited(
    lines: Iterable[str],
    name: str,
    column: str | None,
    usual_delimiter: str,
    on_bad: OnBadRow = refuse,
) -> Iterator[str]:
    """A column by its name in the header, or by its number from 1 in a table with no header."""
    wanted = [] if is_number(column) else [column] if column else USUAL_COLUMNS
    header, rows, delimiter = split_table(lines, name, wanted, usual_delimiter)
    if header:
        index = choose_column(header, column, name)
    elif column and is_number(column):
        index = int(column) - 1
    elif head := [cells for _, cells in itertools.islice(rows, _TITLE_ROWS)]:
        raise _no_column(max(head, key=len), column, name)

    def cell(row: Row) -> str:
        check_width(row, index + 1, len(header or ()), delimiter, name)
        return row[1][index]

    yield from each_row(cell, rows, on_bad)


def check_width(row: Row, least: int, most: int, delimiter: str, name: str) -> None:
    """Empty cells past the `most` that a header names are fine. 0 is no limit."""
    number, cells = row
    if len(cells) < least or (most and any(cell.strip() for cell in cells[most:])):
        cure = f" A text that holds {delimiter!r} must be in double quotes."
        raise InputError(
            f"{name}, line {number}: {len(cells)} cell(s), but expected {most or least}."
            + cure * (len(cells) >= least)
        )


def split_table(
    lines: Iterable[str], name: str, wanted: Sequence[str], usual_delimiter: str
) -> Delimited:
    """The header is the row that names a wanted column. Without one, every row is data."""
    numbered = itertools.dropwhile(lambda entry: not entry[1].strip(), enumerate(lines, 1))
    head = list(itertools.islice(numbered, _TITLE_ROWS))
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual_delimiter)
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\s*', head[0][1])):  # Excel's own hint
        head, delimiters = head[1:], [declared[1]]
    delimiter, body, header = _layout([line for _, line in head], delimiters, wanted)
    rows = _rows(itertools.chain(head[body:], numbered), delimiter, name)
    return Delimited(header, (row for row in rows if any(map(str.strip, row[1]))), delimiter)


def _layout(
    lines: list[str], delimiters: list[str], wanted: Sequence[str]
) -> tuple[str, int, list[str] | None]:
    """The delimiter, the first line of data, and the header."""
    tables = {delimiter: [_cells(line, delimiter) for line in lines] for delimiter in delimiters}
    headers = [
        (delimiter, row + 1, cells)
        for delimiter, table in tables.items()
        for row, cells in enumerate(table)
        if find_column(cells, wanted) and not _is_among_data(table, row, wanted)
    ]
    if headers:
        # A title that happens to be the column's name is narrower than the real header.
        delimiter, body, cells = min(headers, key=lambda found: (len(found[2]) == 1, found[1]))
        # In a table of one column, a comma can only be text.
        return delimiter if len(cells) > 1 else "\t", body, cells

    def regularity(delimiter: str) -> tuple[int, bool]:
        """How many rows share the commonest width, if it is more than one cell."""
        widths = Counter(map(len, filter(None, tables[delimiter])))
        width, count = max(widths.items(), key=lambda entry: entry[::-1], default=(1, 0))
        # Texts seldom hold tabs or semicolons, and may all hold a comma.
        return (count, delimiter != ",") if width > 1 else (0, False)

    return max(delimiters, key=regularity), 0, None


def _is_among_data(table: list[list[str]], row: int, wanted: Sequence[str]) -> bool:
    """A label may happen to be a column's name. Then it recurs, or full rows come before it."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in table]
    above = sum(count >= filled[row] for count in filled[:row])
    index = find_column(table[row], wanted)[0]
    recurs = any(cells[index : index + 1] == [table[row][index]] for cells in table[row + 1 :])
    return above > 2 or (above > 0 and filled[row] > 1 and recurs)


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
