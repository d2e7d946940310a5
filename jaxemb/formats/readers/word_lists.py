"""The rows of a list of word pairs or analogies.

These are laid out more loosely than other tables: they have comments, rows of several widths, and
often nothing but spaces between the cells.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxemb.formats.decoding import TextFile
from jaxemb.formats.readers import plain_text
from jaxemb.formats.readers.layout import Request
from jaxemb.formats.readers.tables import delimited
from jaxemb.formats.records import RecordOptions, read_records
from jaxemb.formats.sources import open_records

FIRST_WORD_NAMES = ("word1", "word 1", "word_1", "term1", "word_a")
SECOND_WORD_NAMES = ("word2", "word 2", "word_2", "term2", "word_b")

_DELIMITERS = ("\t", ";", "|", ",", " ")  # a comma may also be a decimal mark
_MAX_LINE_CHARACTERS = 10_000
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?")


class Row(NamedTuple):
    where: str
    cells: list[str]
    """Without padding, or empty cells at the end."""


def as_number(cell: str) -> float | None:
    """With a decimal point or a decimal comma. "nan" and "infinity" are words."""
    is_number = len(cell) < 100 and _NUMBER.fullmatch(cell)
    return float(cell.replace(",", ".")) if is_number else None


def read_rows(source: str, options: RecordOptions) -> Iterator[Row]:
    """Every row but the empty ones and the comments. A header is a row like any other."""
    with open_records(source, options, Request()) as (layout, _):
        is_text = layout in (plain_text.TEXT, delimited.CSV, delimited.TSV)
    for where, cells in (_text_rows if is_text else _table_rows)(source, options):
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not cells[0].startswith("#"):
            yield Row(where, cells)


def _table_rows(source: str, options: RecordOptions) -> Iterator[Row]:
    names = None
    for where, fields, _ in read_records(source, options, FIRST_WORD_NAMES, is_table=True):
        if names is None:
            names = list(fields)
            if not all(map(str.isdecimal, names)):  # which stand for no header
                yield Row(where, names)
        yield Row(where, ["" if fields.get(name) is None else str(fields[name]) for name in names])


def _text_rows(source: str, options: RecordOptions) -> Iterator[Row]:
    with TextFile(source, options.encoding, _MAX_LINE_CHARACTERS) as file:
        delimiter = _choose_delimiter(file.sample)
        for number, line in enumerate(file.lines(), 1):
            yield Row(f"{file.name}, line {number}", _split(line, delimiter))


def _choose_delimiter(sample: Sequence[str]) -> str:
    """The first that parts lines into three cells or more about as often as any does."""
    lines = [line for line in sample if not line.lstrip('" ').startswith("#")]
    counts = {d: sum(len(_split(line, d)) > 2 for line in lines) for d in _DELIMITERS}
    return next(d for d in _DELIMITERS if 2 * counts[d] >= max(counts.values()))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:  # a quote that does not enclose a cell is text
        return line.split(delimiter)
