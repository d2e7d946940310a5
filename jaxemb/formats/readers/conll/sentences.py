"""Sentences that are written a word a line, with a blank line after each."""

from collections.abc import Iterable, Iterator, Sequence

from jaxemb.errors import InputError
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS
from jaxemb.formats.readers.file_format import Request, Row
from jaxemb.formats.records import Record, is_column_number

MAX_SENTENCE_WORDS = 200_000
MAX_DOCUMENT_WORDS = 100_000
_MAX_DOCUMENT_CHARACTERS = 50_000_000  # with all the columns of a CoNLL file

Line = tuple[int, str]  # its number, and its text


def check_length(words: int, characters: int, where: str) -> None:
    if words > MAX_SENTENCE_WORDS or characters > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{where}: the sentence that starts here passes the limit of {MAX_SENTENCE_WORDS:,}"
            f" words or {MAX_LINE_CHARACTERS:,} characters. Put a blank line after each sentence."
        )


def check_document_length(words: int, where: str, characters: int = 0) -> None:
    if words > MAX_DOCUMENT_WORDS or characters > _MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{where}: the document passes the limit of {MAX_DOCUMENT_WORDS:,} words or"
            f" {_MAX_DOCUMENT_CHARACTERS:,} characters. Split it into parts, such as chapters."
        )


def blocks(lines: Iterable[str], name: str) -> Iterator[list[Line]]:
    """The runs of lines between blank ones."""
    block: list[Line] = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            if not block:
                where = f"{name}, line {number}"
                characters = 0
            block.append((number, line))
            characters += len(line)
            check_length(len(block), characters, where)
        elif block:
            yield block
            block = []
    if block:
        yield block


def split_cells(line: str) -> list[str]:
    """A word may hold a space, so spaces separate only where there is no tab."""
    return line.rstrip().split("\t") if "\t" in line else line.split()


def split_lines(lines: Iterable[Line]) -> list[Row]:
    return [Row(number, split_cells(line)) for number, line in lines]


def column_number(column: str, name: str) -> int:
    if not is_column_number(column):
        raise InputError(f"{name}: CoNLL columns have no names. Give a number, from 1.")
    return int(column)


def cells_of(rows: Sequence[Row], column: int, name: str) -> list[str]:
    """The cells of a column, which is counted from 1."""
    for number, cells in rows:
        if len(cells) < column:
            raise InputError(f"{name}, line {number}: there is no column {column}.")
    return [cells[column - 1].strip() for _, cells in rows]


def sentence_record(rows: Sequence[Row], column: int, request: Request, name: str) -> Record:
    """The words in a column: as `words` if tags go with them, or else as `text`."""
    where = f"{name}, line {rows[0].number}"
    words = cells_of(rows, column, name)
    if not request.tags:
        return Record(where, {"text": words})
    return Record(where, {"words": words}, [f"{name}, line {row.number}" for row in rows])
