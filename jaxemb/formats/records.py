"""Records of named fields, which every file format gives, and finding a column among them."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from jaxemb.errors import InputError, suggestion
from jaxemb.formats.decoding import MAX_LINE_CHARACTERS, OnBadRow
from jaxemb.formats.texts import Words

USUAL_COLUMNS = ("text", "sentence")

_MAX_COMPOUND_PARTS = 4  # A word may have several parts between spaces, as in Vietnamese.

T = TypeVar("T")
Raw = TypeVar("Raw")


class Record(NamedTuple):
    where: str
    """The file and the line, for messages."""
    fields: dict[str, Any]
    locations: Sequence[str] = ()
    """The file and the line of each word, if each had a line of its own."""


def find_column(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The indices of the first of `wanted` that is there. An exact name beats one in any case."""
    for column in wanted:
        exact = [index for index, name in enumerate(names) if name == column]
        loose = column.strip().casefold()
        found = exact or [i for i, name in enumerate(names) if name.strip().casefold() == loose]
        if found:
            return found
    return []


def is_column_number(column: str | None) -> bool:
    """Whether a column is given by its number, from 1."""
    return bool(column and re.fullmatch(r"0*[1-9][0-9]{0,8}", column))


def choose_column(names: Sequence[str], column: str | None, source: str) -> int:
    found = find_column(names, [column] if column else USUAL_COLUMNS)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{source}: {len(found)} columns are named '{names[found[0]]}'.")
    raise no_column(names, column, source)


def check_distinct(names: Iterable[str], source: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{source}: {count} columns are named {name!r:.40}. Rename one.")


def quoted_list(values: Sequence[str], limit: int = 20) -> str:
    """The first few names or cells, cut short enough for a message."""
    return ", ".join(f"{value!r:.40}" for value in values[:limit])


def no_column(names: Sequence[str], column: str | None, source: str) -> InputError:
    listed = quoted_list(names)
    if column:
        nearest = suggestion(column, (name[:100] for name in names[:1000]))
        return InputError(f"{source}: no column '{column}' among {listed}.{nearest}")
    return InputError(
        f"{source}: which of the columns {listed} holds the text?"
        " Name it with --column (in Python, column=; in a config, data.column)."
    )


def as_text(value: object, source: str) -> str | list[str]:
    """A cell as a string or a word list. A missing value is an empty text."""
    if isinstance(value, list) and all(isinstance(word, str) for word in value):
        if not isinstance(value, Words):
            _check_not_texts(value, source)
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


def _check_not_texts(words: list[str], source: str) -> None:
    """A file may have a word with a space, such as "New York", but not mostly sentences."""
    sizes = [len(word.split()) for word in words if " " in word]
    if sizes and 2 * len(sizes) >= len(words) and max(sizes) > _MAX_COMPOUND_PARTS:
        raise InputError(
            f"{source}: a list stands for the words of one text, but {words!r:.80} holds sentences."
            " Give each text a row of its own, and a pair the columns text and text_pair."
        )


def each_row(read: Callable[[Raw], T], rows: Iterable[Raw], on_bad: OnBadRow) -> Iterator[T]:
    """As `map`, but a row that `read` refuses goes to `on_bad`."""
    for row in rows:
        try:
            found = read(row)
        except InputError as error:
            on_bad(error)
        else:
            yield found


def text_of(record: Record, column: str | None) -> str | list[str]:
    name = column or USUAL_COLUMNS[0]
    if name not in record.fields:
        names = list(record.fields)
        name = names[choose_column(names, column, record.where)]
    return as_text(record.fields[name], record.where)
