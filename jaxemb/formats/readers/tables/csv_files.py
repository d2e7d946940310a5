"""CSV and TSV files, as people really save them."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import TextFile, refuse, take_sample
from jaxemb.formats.readers.file_format import FileFormat, Request, Row
from jaxemb.formats.readers.tables.headers import (
    find_header,
    named_row,
    names_a_column,
    plain_cells,
)
from jaxemb.formats.readers.tables.quoting import Dialect, read_rows, sample_rows
from jaxemb.formats.readers.tables.table_records import table_records
from jaxemb.formats.records import Record, each_row

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_QUOTING = {"quoted": True, "plain": False}
_NO_DELIMITER = "\0"  # which no text has
_EXCELS_HINT = re.compile(r'"?sep=([^"])"?\s*')


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """Excel saves "text" with tabs, and then the header tells."""
    cells = next(filter(str.strip, sample), "").split("\t")
    # A job that needs columns gets a table anyway, unless another layout claims the file.
    return not request.needs_columns and len(cells) > 1 and names_a_column(cells, request)


def _read(usual: str, file: TextFile, request: Request) -> Iterator[Record]:
    # A row may span lines, so where bad rows are passed over, flaws are looked for in whole rows.
    skips_bad_rows = request.on_bad is not refuse
    numbered = enumerate(file.lines(keep_flawed=skips_bad_rows), 1)
    numbered_text = itertools.dropwhile(lambda entry: not entry[1].strip(), numbered)
    if not (start := take_sample(numbered_text, lambda entry: len(entry[1]))):
        return
    first, head = start[0][0], [line for _, line in start]

    delimiters = sorted(_DELIMITERS.values(), key=lambda delimiter: delimiter != usual)
    if declared := _EXCELS_HINT.fullmatch(head[0]):
        first, head, delimiters = first + 1, head[1:], [declared[1]]
    if request.variant in _DELIMITERS:
        delimiters = [_DELIMITERS[request.variant]]
    dialect, sample = _choose_dialect(head, first, delimiters, request, file.name)
    header = find_header(sample, request, file.name, "line")
    if header:
        head, first = head[header.number - first :], header.number
    spaced = _is_spaced(head[:1] if header else head, dialect.delimiter)
    dialect = dataclasses.replace(dialect, spaced=spaced)

    width = len(plain_cells(header.cells)) if header else _commonest_width(sample)
    lines = itertools.chain(head, (line for _, line in numbered))
    rows = read_rows(lines, first, dialect, width, file.name)
    if header:
        header = next(rows)
    if skips_bad_rows:
        rows = each_row(functools.partial(_without_flaws, file), rows, request.on_bad)
    hint = f" A text that holds {dialect.delimiter!r} must be in double quotes."
    yield from table_records(header, rows, request, f"{file.name}, line", hint)


def _without_flaws(file: TextFile, row: Row) -> Row:
    if flaw := file.flaw("".join(row.cells), row.number):
        raise flaw
    return row


def _choose_dialect(
    lines: list[str], first: int, delimiters: list[str], request: Request, name: str
) -> tuple[Dialect, list[Row]]:
    """The delimiter that splits a header at the top, or else the most rows alike; and those rows.

    The first of `delimiters` is the one that the file's name suggests.
    """

    @functools.cache
    def split(delimiter: str) -> tuple[Dialect, list[Row]]:
        quoted = _QUOTING.get(request.variant, None if delimiter == "\t" else True)
        dialect = Dialect(delimiter, quoted, spaced=True)
        return dialect, sample_rows(lines, first, dialect)

    def header_width(delimiter: str) -> int:
        rows = split(delimiter)[1]
        index = None if request.is_numbered else named_row(rows, request)
        return 0 if index is None else len(rows[index].cells)

    usual = delimiters[0]
    if len(delimiters) == 1:
        return split(usual)
    for delimiter in () if request.is_numbered else delimiters:
        top = split(delimiter)[1][:1]
        if top and len(top[0].cells) > 1 and names_a_column(top[0].cells, request):
            return split(delimiter)
    scores = {delimiter: _rows_alike(split(delimiter)[1]) for delimiter in delimiters}
    best = [d for d in delimiters if scores[d] == max(scores.values()) > 0] or [usual]
    if with_header := [delimiter for delimiter in best if header_width(delimiter) > 1]:
        return split(with_header[0])
    if header_width(best[0]) == 1:  # in a table of one column, a comma can only be text
        return split("\t" if usual == "\t" else _NO_DELIMITER)
    if len(best) > 1 and best[0] != "\t":
        flags = [f"--format csv:{key}" for key, mark in _DELIMITERS.items() if mark in best]
        raise InputError(
            f"{name}: is it {' or '.join(map(repr, best))} that separates the cells? Choose with"
            f" {' or '.join(flags)} (in a config, data.format)."
        )
    return split(best[0])


def _commonest_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows if row.cells)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _rows_alike(rows: Sequence[Row]) -> int:
    """How many rows have one width of several cells. 0 unless most do, from the first such on."""
    width = _commonest_width([row for row in rows if len(row.cells) > 1])
    widths = [len(row.cells) for row in rows if row.cells]
    count = widths.count(width) if width > 1 else 0
    return count if count > 1 and 2 * count > len(widths) - widths.index(width) else 0


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows every delimiter, as in `id, text`."""
    cells = [cell for line in lines for cell in line.split(delimiter)[1:] if cell.strip()]
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


_VARIANTS = (*_DELIMITERS, *_QUOTING)
CSV = FileFormat("csv", functools.partial(_read, ","), (".csv",), variants=_VARIANTS)
TSV = FileFormat("tsv", functools.partial(_read, "\t"), (".tsv",), _recognizes, variants=_VARIANTS)
