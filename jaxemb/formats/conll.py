"""Sentences from CoNLL and CoNLL-U files, which have a word a line."""

import itertools
import re
from collections.abc import Iterable, Iterator

from jaxemb.errors import InputError

_CONLLU_ID = re.compile(r"\d+([-.]\d+)?")


def _blocks(lines: Iterable[str]) -> Iterator[list[tuple[int, str]]]:
    for filled, block in itertools.groupby(enumerate(lines, 1), lambda row: bool(row[1].strip())):
        if filled:
            yield list(block)


def read_conllu(lines: Iterable[str], name: str) -> Iterator[list[str]]:
    """Syntactic words: "can't" is its two parts, and empty nodes are not words."""
    for block in _blocks(lines):
        words = []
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
                words.append(cells[1])
        if words:
            yield words


def read_conll(lines: Iterable[str], name: str, column: str | None) -> Iterator[list[str]]:
    """Words from the first column, as in CoNLL-2003, or from the one that `column` numbers."""
    if column and not (column.isdecimal() and int(column) > 0):
        raise InputError(f"{name}: CoNLL columns have no names. Give a number, from 1.")
    index = int(column or 1) - 1
    for block in _blocks(lines):
        # "#" can be a word, so only the comment forms in use are comments.
        rows = [
            (number, line.split("\t") if "\t" in line else line.split())
            for number, line in block
            if not re.match(r"-DOCSTART-|# ?[\w.]+( \w+)? = |#(begin|end) document", line)
        ]
        for number, cells in rows:
            if len(cells) <= index:
                raise InputError(f"{name}, line {number}: there is no column {index + 1}.")
        words = [cells[index].strip() for _, cells in rows]
        if not column and len(words) > 2 and words[:3] == ["1", "2", "3"] and len(rows[0][1]) > 4:
            raise InputError(
                f"{name}, line {rows[0][0]}: the first column numbers the words."
                " Use --format conllu, or choose the words with --column."
            )
        if words:
            yield words
