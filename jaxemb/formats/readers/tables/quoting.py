"""From the lines of a CSV or TSV file to rows of cells."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from jaxemb.errors import InputError
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS
from jaxemb.formats.readers.file_format import Row, format_flag
from jaxemb.formats.readers.tables.cells import is_numeric

_LOOKAHEAD_LINES = 10_000  # This many lines decide whether a TSV file's quotes are text.
# A quote that is a whole cell is a word, as in tagged text, and does not open a cell.
_QUOTED_CELL_OR_STRAY = re.compile(r'(?<![^\t\n])"(?!\t)(?:[^"]|"")*+"(?![^\t\n])|(")')
_COMMA_IN_A_BARE_CELL = re.compile(r'(?<![^\t\n])[^"\t\n,]*+,')
_QUOTING_HINT = f"Choose with --format tsv:quoted or {format_flag('tsv:plain')}."


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool | None
    """Whether quotes enclose cells. With None, the lines from the first quote on decide."""
    spaced: bool = False
    """Whether spaces after a delimiter belong to it, and not to the cell."""


def sample_rows(lines: list[str], first: int, dialect: Dialect) -> list[Row]:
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


def read_rows(
    lines: Iterator[str], first: int, dialect: Dialect, width: int, name: str
) -> Iterator[Row]:
    """`first` is the first line's number, and `width` how many cells a row should have."""
    for number, line in enumerate(lines, first):
        if '"' in line and dialect.quoted is not False:
            break
        yield Row(number, _split(line, dialect))
    else:
        return
    # This is the first line with a quote. In a TSV file, the next lines show what quotes are for.
    ahead, is_cut = ([line], True) if dialect.quoted else _look_ahead(line, lines)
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


def _split(line: str, dialect: Dialect) -> list[str]:
    cells = line.split(dialect.delimiter) if line.strip() else []
    return [cell.lstrip(" ") for cell in cells] if dialect.spaced else cells


def _reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    return csv.reader(
        lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, strict=strict
    )


def _look_ahead(line: str, lines: Iterator[str]) -> tuple[list[str], bool]:
    """The next lines, and whether more may follow them."""
    ahead = [line]
    size = len(line)
    for following in lines:
        ahead.append(following)
        size += len(following)
        if len(ahead) >= _LOOKAHEAD_LINES or size > 2 * MAX_LINE_CHARACTERS:
            return ahead, True
    return ahead, False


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
    lines: Iterable[str], number: int, dialect: Dialect, width: int, name: str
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
