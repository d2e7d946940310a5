"""One input of a model: a string, a list of words, or a pair of those."""

import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, NamedTuple

from jaxemb.errors import InputError

_INNER_SPACE = re.compile(r"\S[ \t\r\n]+\S")


class Words(list[str]):
    """The words of one text, taken as they are: `Words(["New York", "sleeps"])`.

    A plain list serves as well, unless one of its words holds a space.
    """


class Input(NamedTuple):
    """A text, and perhaps a second one that a model reads with it."""

    text: str | Words
    pair: str | Words | None = None


def as_input(value: object, where: str, pairs: bool | None = None) -> Input:
    """A tuple of two is a pair, and a list is the words of one text.

    `pairs` is true if the caller knows that it reads pairs, and false if it cannot read them.
    """
    pair_types = (tuple, list) if pairs else (tuple,)
    if isinstance(value, Words) or not isinstance(value, pair_types) or len(value) != 2:
        return Input(_as_single_text(value, where))
    if pairs is False:
        raise InputError(
            f"{where} is a pair, {value!r:.60}, where one text is read at a time. Give the two"
            " texts apart, or if these are the words of one text, give them as a list."
        )
    if pairs is None and all(isinstance(each, str) and len(each.split()) == 1 for each in value):
        raise InputError(
            f"{where}: is {value!r:.60} a pair of texts, or one text of two words? Give words as"
            " a list, and the second texts of pairs as pairs=[...]."
        )
    first, second = value
    return Input(_as_single_text(first, where), _as_single_text(second, where))


def _as_single_text(value: Any, where: str) -> str | Words:
    if isinstance(value, str | Words):
        return value
    is_sequence = isinstance(value, Iterable) and not isinstance(value, bytes | Mapping | Set)
    words = Words(value) if is_sequence else None
    if words is None or not all(isinstance(word, str) for word in words):
        raise InputError(
            f"{where}: a text must be a string or a list of strings, not {value!r:.80}."
        )
    phrase = next(filter(_INNER_SPACE.search, words), None)
    if phrase is not None:
        raise InputError(
            f"{where}: a list stands for the words of one text, but {phrase!r:.60} holds a space."
            " Give a pair as a tuple, and several texts one after another. If that is one word,"
            " give the list as jaxemb.Words([...])."
        )
    return words
