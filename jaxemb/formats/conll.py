"""Sentences from CoNLL and CoNLL-U files, which have a word a line."""

import itertools
import re
from collections.abc import Iterable, Iterator

from jaxemb.errors import InputError
from jaxemb.formats.tables import Row, is_number

_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")


def _blocks(lines: Iterable[str]) -> Iterator[list[tuple[int, str]]]:
    for filled, block in itertools.groupby(enumerate(lines, 1), lambda row: bool(row[1].strip())):
        if filled:
            yield list(block)


def conllu_sentences(lines: Iterable[str], name: str) -> Iterator[list[Row]]:
    """Syntactic words: "can't" is its two parts, and empty nodes are not words."""
    for block in _blocks(lines):
        rows = []
        for number, line in block:
            if line.lstrip().startswith("#"):
                continue
            # A word may hold a space, so spaces separate only where there is no tab.
            cells = line.strip().split("\t") if "\t" in line else line.split()
            if len(cells) < 2 or not _CONLLU_ID.fullmatch(cells[0].strip()):
                raise InputError(
                    f"{name}, line {number}: expected a word's number and then the word."
                    " If the word comes first, use --format conll."
                )
            if cells[0].strip().isdecimal():
                rows.append((number, cells))
        if rows:
            yield rows


def conll_sentences(lines: Iterable[str]) -> Iterator[list[Row]]:
    for block in _blocks(lines):
        # "#" can be a word, so only the comment forms in use are comments.
        rows = [
            (number, line.rstrip().split("\t") if "\t" in line else line.split())
            for number, line in block
            if not re.match(r"-DOCSTART-|# ?[\w.]+( \w+)? = |#(begin|end) document", line)
        ]
        if rows:
            yield rows


def cells_of(rows: list[Row], column: str, name: str) -> list[str]:
    if not is_number(column):
        raise InputError(f"{name}: CoNLL columns have no names. Give a number, from 1.")
    for number, cells in rows:
        if len(cells) < int(column):
            raise InputError(f"{name}, line {number}: there is no column {column}.")
    return [cells[int(column) - 1].strip() for _, cells in rows]


def words_of(rows: list[Row], column: str | None, name: str) -> list[str]:
    """From the first column, as in CoNLL-2003, or from the one that `column` numbers."""
    words = cells_of(rows, column or "1", name)
    if not column and words[:3] == ["1", "2", "3"] and len(rows[0][1]) > 4:
        raise InputError(
            f"{name}, line {rows[0][0]}: the first column numbers the words."
            " Use --format conllu, or choose the words with --column."
        )
    return words
