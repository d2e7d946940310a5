"""CSV and TSV files, as people really save them."""

import contextlib
import csv
import functools
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxemb.errors import InputError
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, TextFile, refuse, take_sample, take_until
from jaxemb.formats.readers.file_format import FileFormat, Request, Row, format_flag
from jaxemb.formats.readers.tables import headers
from jaxemb.formats.readers.tables.cells import is_numeric
from jaxemb.formats.readers.tables.table_records import table_records
from jaxemb.formats.records import Record, each_row

_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|"}
_QUOTING = {"quoted": True, "plain": False}
_NO_DELIMITER = "\0"  # which no text has
_SEP_LINE = re.compile(r'"?sep=([^"])"?\s*')  # Excel follows a first line such as sep=;
_LOOKAHEAD_LINES = 10_000  # This many lines decide whether a TSV file's quotes are text.
_LOOKAHEAD_CHARACTERS = 2 * MAX_LINE_CHARACTERS + 1
# A quote that is a whole cell is a word, as in tagged text, and does not open a cell.
_QUOTED_CELL_OR_STRAY = re.compile(r'(?<![^\t\n])"(?!\t)(?:[^"]|"")*+"(?![^\t\n])|(")')
_COMMA_IN_A_BARE_CELL = re.compile(r'(?<![^\t\n])[^"\t\n,]*+,')
_QUOTING_HINT = f"Choose with --format tsv:quoted or {format_flag('tsv:plain')}."


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool | None
    """Whether quotes enclose cells. With None, the lines from the first quote on decide."""
    spaced: bool
    """Whether spaces after a delimiter belong to it, and not to the cell."""


def _recognizes(sample: Sequence[str], request: Request) -> bool:
    """Excel saves a .txt file with tabs between the cells, which its header shows."""
    cells = next(filter(str.strip, sample), "").split("\t")
    # A job that needs columns gets a table anyway, unless another format recognizes the file.
    return not request.needs_columns and len(cells) > 1 and headers.names_a_column(cells, request)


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
    header = headers.find_header(sample, request, file.name, "line")
    if header:  # Drop the titles above it.
        head = head[header.number - first :]
        first = header.number
    dialect = _dialect(delimiter, request, _is_spaced(head[:1] if header else head, delimiter))

    width = len(headers.normalized(header.cells)) if header else _commonest_width(sample)
    lines = itertools.chain(head, (line for _, line in numbered))
    rows = _read_rows(lines, first, dialect, width, file.name)
    if header:
        header = next(rows)
    if skips_bad_rows:
        rows = each_row(functools.partial(_check_bytes, file), rows, request.on_bad)
    hint = f" A text that holds {delimiter!r} must be in double quotes."
    yield from table_records(header, rows, request, f"{file.name}, line", hint)


def _check_bytes(file: TextFile, row: Row) -> Row:
    file.check_bytes("".join(row.cells), row.number)
    return row


def _dialect(delimiter: str, request: Request, spaced: bool = True) -> _Dialect:
    quoted_by_default = None if delimiter == "\t" else True
    return _Dialect(delimiter, _QUOTING.get(request.variant, quoted_by_default), spaced)


def _choose_delimiter(
    lines: list[str], first: int, delimiters: list[str], request: Request, name: str
) -> tuple[str, list[Row]]:
    """The delimiter that splits a header at the top, or else the most rows alike; and those rows.

    The first of `delimiters` is the one that the file's name suggests. `csv.Sniffer` will not do:
    it picks a delimiter even where two fit, and titles above a header mislead it.
    """
    samples = {}
    for delimiter in delimiters:
        rows = _sample_rows(lines, first, _dialect(delimiter, request))
        top = rows[0].cells if rows else []
        is_header = (
            len(top) > 1 and not request.is_numbered and headers.names_a_column(top, request)
        )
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
        return delimiter, _sample_rows(lines, first, _dialect(delimiter, request))
    if len(best) > 1 and best[0] != "\t":
        flags = [f"--format csv:{key}" for key, mark in _DELIMITERS.items() if mark in best]
        raise InputError(
            f"{name}: is it {' or '.join(map(repr, best))} that separates the cells? Choose with"
            f" {' or '.join(flags)} (in a config, data.format)."
        )
    return best[0], samples[best[0]]


def _header_width(rows: Sequence[Row], request: Request) -> int:
    index = headers.find_named_row(rows, request)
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


# From lines to rows of cells, once the dialect is known.


def _sample_rows(lines: list[str], first: int, dialect: _Dialect) -> list[Row]:
    """Nothing is refused, since the dialect may be the wrong one, and a title may be anything."""
    if dialect.quoted is False or (dialect.quoted is None and _quotes_are_text(lines, is_cut=True)):
        return [Row(number, _split(line, dialect)) for number, line in enumerate(lines, first)]
    reader = _reader((f"{line}\n" for line in lines), dialect, strict=False)
    rows = []
    number = first
    with contextlib.suppress(csv.Error):  # A cell past the limit ends the sample.
        for cells in reader:
            rows.append(Row(number, cells))
            number = first + reader.line_num
    return rows


def _read_rows(
    lines: Iterator[str], first: int, dialect: _Dialect, width: int, name: str
) -> Iterator[Row]:
    """`first` is the first line's number, and `width` how many cells a row should have."""
    for number, line in enumerate(lines, first):
        if '"' in line and dialect.quoted is not False:
            break
        yield Row(number, _split(line, dialect))
    else:
        return
    # This is the first line with a quote. In a TSV file, the next lines show what quotes are for.
    following = itertools.islice(lines, 0 if dialect.quoted else _LOOKAHEAD_LINES - 1)
    ahead = take_until(itertools.chain([line], following), len, _LOOKAHEAD_CHARACTERS)
    is_cut = len(ahead) == _LOOKAHEAD_LINES or sum(map(len, ahead)) >= _LOOKAHEAD_CHARACTERS
    rest = itertools.chain(ahead, lines)
    if dialect.quoted is None and _quotes_are_text(ahead, is_cut):
        yield from (Row(n, _split(text, dialect)) for n, text in enumerate(rest, number))
    elif dialect.quoted or _quotes_follow_a_rule(ahead, is_top=number == first):
        yield from _quoted_rows(rest, number, dialect, width, name)
    else:
        raise InputError(
            f"{name}, line {number}: do the quotes in {line!r:.60} enclose a cell, or are they"
            f" part of its text? {_QUOTING_HINT}"
        )


def _split(line: str, dialect: _Dialect) -> list[str]:
    cells = line.split(dialect.delimiter) if line.strip() else []
    return [cell.lstrip(" ") for cell in cells] if dialect.spaced else cells


def _reader(lines: Iterable[str], dialect: _Dialect, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    return csv.reader(
        lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=strict
    )


def _quotes_are_text(lines: list[str], is_cut: bool) -> bool:
    """Spreadsheets put any cell with a quote in quotes. Data sets such as GLUE's do not."""
    text = "\n".join(lines)
    for found in _QUOTED_CELL_OR_STRAY.finditer(text):
        if found[1]:  # This quote encloses no cell.
            # Near the end of these lines, it may open a cell that closes further on.
            opens_a_cell = text[found.start() - 1 : found.start()] in ("\t", "\n")
            is_near_the_cut = is_cut and text.count("\n", found.start()) < len(lines) // 2
            return not (opens_a_cell and is_near_the_cut)
    return False


def _quotes_follow_a_rule(lines: list[str], is_top: bool) -> bool:
    """Whether a program put the quotes around cells, and they are not quotations in the texts.

    Every program quotes a cell that needs it. R quotes all but numbers, and Excel any with a comma.
    """
    text = "\n".join(lines)
    insides = [found[0][1:-1] for found in _QUOTED_CELL_OR_STRAY.finditer(text) if not found[1]]
    if any(not inside or re.search('["\t\n]', inside) for inside in insides):
        return True
    bare = [cell for cell in lines[0].split("\t") if cell and not cell.startswith('"')]
    if is_top and all(map(is_numeric, bare)) and all('"' in line for line in lines if line.strip()):
        return True
    have_commas = len(insides) > 2 and all("," in inside for inside in insides)
    return have_commas and not _COMMA_IN_A_BARE_CELL.search(text)


def _quoted_rows(
    lines: Iterable[str], number: int, dialect: _Dialect, width: int, name: str
) -> Iterator[Row]:
    spanned: list[str] = []  # the lines of the row that is being read
    try:
        for cells in _reader(_record_lines(lines, spanned), dialect, strict=True):
            is_in_doubt = dialect.quoted is None and len(spanned) > 1
            if is_in_doubt and all(
                line.count(dialect.delimiter) + 1 >= width for line in (spanned[0], spanned[-1])
            ):
                raise InputError(
                    f"{name}, lines {number} to {number + len(spanned) - 1}: are these one row with"
                    f" a cell in quotes, or several rows whose texts have quotes? {_QUOTING_HINT}"
                )
            yield Row(number, cells if spanned[0].strip() else [])
            number += len(spanned)
            spanned.clear()
    except csv.Error as error:
        plain = "tsv:plain" if dialect.delimiter == "\t" else "csv:plain"
        raise InputError(
            f"{name}, line {number}: the quotes do not pair up ({error}). Inside a quoted cell,"
            f' write a quote as "". If quotes are only text here, use {format_flag(plain)}.'
        ) from None


def _record_lines(lines: Iterable[str], spanned: list[str]) -> Iterator[str]:
    """Lines for `csv.reader`. Each is added to `spanned`, which the caller clears after a row."""
    size = 0
    for line in lines:
        size = size + 1 + len(line) if spanned else len(line)
        if size > MAX_LINE_CHARACTERS:
            raise csv.Error(f"the row passes the limit of {MAX_LINE_CHARACTERS:,} characters")
        spanned.append(line)
        yield f"{line}\n"


_VARIANTS = (*_DELIMITERS, *_QUOTING)
CSV = FileFormat("csv", functools.partial(_read, ","), (".csv",), variants=_VARIANTS)
TSV = FileFormat("tsv", functools.partial(_read, "\t"), (".tsv",), _recognizes, variants=_VARIANTS)
