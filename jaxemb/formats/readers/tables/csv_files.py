"""CSV and TSV files, as people really save them."""

import functools
import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile, refuse, take_sample
from jaxemb.formats.readers.file_format import FileFormat, Request, Row
from jaxemb.formats.readers.tables.headers import (
    find_header,
    find_named_row,
    names_a_column,
    normalized,
)
from jaxemb.formats.readers.tables.quoting import Dialect, read_rows, sample_rows
from jaxemb.formats.readers.tables.table_records import table_records
from jaxemb.formats.records import Record, each_row

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_QUOTING = {"quoted": True, "plain": False}
_NO_DELIMITER = "\0"  # which no text has
_SEP_LINE = re.compile(r'"?sep=([^"])"?\s*')  # Excel follows a first line such as sep=;


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """Excel saves a .txt file with tabs between the cells, which its header shows."""
    cells = next(filter(str.strip, sample), "").split("\t")
    # A job that needs columns gets a table anyway, unless another format recognizes the file.
    return not request.needs_columns and len(cells) > 1 and names_a_column(cells, request)


def _read(usual: str, file: TextFile, request: Request) -> Iterator[Record]:
    # A row may span lines. To skip a bad one whole, its bytes are checked once it is a row.
    skips_bad_rows = request.on_bad is not refuse
    numbered = enumerate(file.lines(check_bytes=not skips_bad_rows), 1)
    after_blank_lines = itertools.dropwhile(lambda entry: not entry[1].strip(), numbered)
    start = take_sample(after_blank_lines, lambda entry: len(entry[1]))
    if not start:
        return
    head = [line for _, line in start]
    first = start[0][0]  # the number of the first line of `head`

    delimiters = sorted(_DELIMITERS.values(), key=lambda delimiter: delimiter != usual)
    if declared := _SEP_LINE.fullmatch(head[0]):
        delimiters = [declared[1]]
        head = head[1:]
        first += 1
    if request.variant in _DELIMITERS:
        delimiters = [_DELIMITERS[request.variant]]
    delimiter, sample = _choose_delimiter(head, first, delimiters, request, file.name)
    header = find_header(sample, request, file.name, "line")
    if header:  # Drop the titles above it.
        head = head[header.number - first :]
        first = header.number
    dialect = _dialect(delimiter, request, _is_spaced(head[:1] if header else head, delimiter))

    width = len(normalized(header.cells)) if header else _commonest_width(sample)
    lines = itertools.chain(head, (line for _, line in numbered))
    rows = read_rows(lines, first, dialect, width, file.name)
    if header:
        header = next(rows)
    if skips_bad_rows:
        rows = each_row(functools.partial(_check_bytes, file), rows, request.on_bad)
    hint = f" A text that holds {delimiter!r} must be in double quotes."
    yield from table_records(header, rows, request, f"{file.name}, line", hint)


def _check_bytes(file: TextFile, row: Row) -> Row:
    file.check_bytes("".join(row.cells), row.number)
    return row


def _dialect(delimiter: str, request: Request, spaced: bool = True) -> Dialect:
    quoted_by_default = None if delimiter == "\t" else True
    return Dialect(delimiter, _QUOTING.get(request.variant, quoted_by_default), spaced)


def _choose_delimiter(
    lines: list[str], first: int, delimiters: list[str], request: Request, name: str
) -> tuple[str, list[Row]]:
    """The delimiter that splits a header at the top, or else the most rows alike; and those rows.

    The first of `delimiters` is the one that the file's name suggests. `csv.Sniffer` will not do:
    it picks a delimiter even where two fit, and titles above a header mislead it.
    """
    samples = {}
    for delimiter in delimiters:
        rows = sample_rows(lines, first, _dialect(delimiter, request))
        top = rows[0].cells if rows else []
        is_header = len(top) > 1 and not request.is_numbered and names_a_column(top, request)
        if is_header or len(delimiters) == 1:
            return delimiter, rows
        samples[delimiter] = rows

    usual = delimiters[0]
    scores = {delimiter: _rows_alike(rows) for delimiter, rows in samples.items()}
    best_score = max(scores.values())
    best = [each for each in delimiters if scores[each] == best_score] if best_score else [usual]
    for delimiter in best:
        if _header_width(samples[delimiter], request) > 1:
            return delimiter, samples[delimiter]
    if _header_width(samples[best[0]], request) == 1:  # In one column, a comma can only be text.
        delimiter = "\t" if usual == "\t" else _NO_DELIMITER
        return delimiter, sample_rows(lines, first, _dialect(delimiter, request))
    if len(best) > 1 and best[0] != "\t":
        flags = [f"--format csv:{key}" for key, mark in _DELIMITERS.items() if mark in best]
        raise InputError(
            f"{name}: is it {' or '.join(map(repr, best))} that separates the cells? Choose with"
            f" {' or '.join(flags)} (in a config, data.format)."
        )
    return best[0], samples[best[0]]


def _header_width(rows: Sequence[Row], request: Request) -> int:
    index = find_named_row(rows, request)
    return 0 if index is None else len(rows[index].cells)


def _commonest_width(rows: Sequence[Row]) -> int:
    return max(statistics.multimode(len(row.cells) for row in rows if row.cells), default=1)


def _rows_alike(rows: Sequence[Row]) -> int:
    """How many rows have the commonest width above 1. It counts as 0 unless that is most rows."""
    width = _commonest_width([row for row in rows if len(row.cells) > 1])
    widths = [len(row.cells) for row in rows if row.cells]
    count = widths.count(width)
    if width == 1 or count < 2:
        return 0
    rows_below_titles = len(widths) - widths.index(width)
    return count if 2 * count > rows_below_titles else 0


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, as in `id, text`."""
    cells = [cell for line in lines for cell in line.split(delimiter)[1:] if cell.strip()]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


_VARIANTS = (*_DELIMITERS, *_QUOTING)
CSV = FileFormat("csv", functools.partial(_read, ","), (".csv",), variants=_VARIANTS)
TSV = FileFormat("tsv", functools.partial(_read, "\t"), (".tsv",), _recognizes, variants=_VARIANTS)
