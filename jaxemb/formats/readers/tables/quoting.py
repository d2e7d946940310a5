"""From the lines of a CSV or TSV file to rows of cells."""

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

_LOOKAHEAD_LINES = 10_000  # that decide whether a TSV file's quotes are text
# A quote that is a whole cell is a word, as in tagged text, and does not open a cell.
_QUOTED_CELL_OR_STRAY = re.compile(r'(?<![^\t\n])"(?!\t)(?:[^"]|"")*+"(?![^\t\n])|(")')
_COMMA_IN_A_BARE_CELL = re.compile(r'(?<![^\t\n])[^"\t\n,]*+,')
_CHOOSE_QUOTING = f"Choose with --format tsv:quoted or {format_flag('tsv:plain')}."


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool | None
    """Whether quotes enclose cells. With None, the lines from the first quote on decide."""
    spaced: bool = False
    """Whether spaces after a delimiter belong to it, and not to the cell."""


def sample_rows(lines: Iterable[str], first: int, dialect: Dialect) -> list[Row]:
    """Nothing is refused, since the dialect may be the wrong one, and a title may be anything."""
    lines = list(lines)
    if dialect.quoted is False or (dialect.quoted is None and _quotes_are_text(lines, True)):
        return [Row(number, _split(line, dialect)) for number, line in enumerate(lines, first)]
    reader, rows, number = _reader((f"{line}\n" for line in lines), dialect, False), [], first
    try:
        for cells in reader:
            rows.append(Row(number, cells))
            number = first + reader.line_num
    except csv.Error:  # a cell past the limit
        pass
    return rows


def read_rows(
    lines: Iterator[str], first: int, dialect: Dialect, width: int, name: str
) -> Iterator[Row]:
    """`first` is the first line's number, and `width` how many cells a row should have."""
    for number, line in enumerate(lines, first):
        if '"' not in line or dialect.quoted is False:
            yield Row(number, _split(line, dialect))
            continue
        if dialect.quoted:
            yield from _quoted_rows(itertools.chain([line], lines), number, dialect, width, name)
            return
        ahead, is_cut = _look_ahead(line, lines)
        rest = itertools.chain(ahead, lines)
        if _quotes_are_text(ahead, is_cut):
            yield from (Row(n, _split(text, dialect)) for n, text in enumerate(rest, number))
        elif _a_program_quoted(ahead, is_top=number == first):
            yield from _quoted_rows(rest, number, dialect, width, name)
        else:
            raise InputError(
                f"{name}, line {number}: do the quotes in {line!r:.60} enclose a cell, or are they"
                f" part of its text? {_CHOOSE_QUOTING}"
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
    ahead, size = [line], len(line)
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
        if found[1]:
            # Near the end of a part of the file, it may open a cell that closes further on.
            opens_a_cell = text[found.start() - 1 : found.start()] in ("\t", "\n")
            return not (
                is_cut and opens_a_cell and text.count("\n", found.start()) < len(lines) // 2
            )
    return False


def _a_program_quoted(lines: list[str], is_top: bool) -> bool:
    """Whether cells that are in quotes from end to end follow a rule, as mere quotations do not.

    Every program quotes a cell that needs it. R quotes all but numbers, and Excel any with a comma.
    """
    text = "\n".join(lines)
    insides = [found[0][1:-1] for found in _QUOTED_CELL_OR_STRAY.finditer(text) if not found[1]]
    if not all(insides) or any(mark in inside for inside in insides for mark in '"\t\n'):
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
    size = 0

    def fed() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size = len(line) + (size + 1 if spanned else 0)
            if size > MAX_LINE_CHARACTERS:
                raise csv.Error(f"the row passes the limit of {MAX_LINE_CHARACTERS:,} characters")
            spanned.append(line)
            yield f"{line}\n"

    def is_whole_row(line: str) -> bool:
        return line.count(dialect.delimiter) + 1 >= width

    try:
        for cells in _reader(fed(), dialect, strict=True):
            is_open_to_doubt = dialect.quoted is None and len(spanned) > 1
            if is_open_to_doubt and is_whole_row(spanned[0]) and is_whole_row(spanned[-1]):
                raise InputError(
                    f"{name}, lines {number} to {number + len(spanned) - 1}: are these one row with"
                    f" a cell in quotes, or several rows whose texts have quotes? {_CHOOSE_QUOTING}"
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
