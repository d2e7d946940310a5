"""From a list of words back to the string that a person would have written."""

from collections.abc import Iterator, Sequence

import regex

from jaxemb.errors import InputError
from jaxemb.text.words import Text

_JOINS_PREVIOUS = regex.compile(
    r"""(?xi)
    [.!?…]+ | [,;:%\p{Pe}”’/\-—،؛؟।] | ''
    | n['’]t | ['’](?:s|d|m|ll|re|ve)
    """
)
_JOINS_NEXT = regex.compile(
    r"""(?xi)
    [\p{Ps}“‘¿¡/\-—] | ``
    | (?: [cdjlmnst] | \p{L}*qu | \p{L}+ll | un | quest ) ['’]  # l'amour, dell'arte
    """
)
_JOINS_NEXT_NUMBER = regex.compile(r"[\p{Sc}#]")
# The scripts that are written without spaces, and their punctuation.
_UNSPACED = regex.compile(
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\uff01-\uff65]"
)


def as_written(text: str | Sequence[str]) -> Text:
    """A language model gives spaces a probability too, so for it a list needs the usual ones."""
    return Text.of(text) if isinstance(text, str) else detokenize(text)


def detokenize(words: Sequence[str]) -> Text:
    """The words with the usual spaces: `It rained.`, `isn't`, `(well-known)`, `水を飲む`."""
    if not all(word.strip() for word in words):
        raise InputError(f"The list {words!r:.60} has a blank word. Remove it.")
    parts = []
    spans = []
    end = 0
    for word, space in zip(words, _spaces_before(words), strict=True):
        start = end + len(space)
        end = start + len(word)
        parts += [space, word]
        spans.append((start, end))
    return Text("".join(parts), list(words), spans, from_words=True)


def _spaces_before(words: Sequence[str]) -> Iterator[str]:
    unspaced = [bool(_UNSPACED.match(word)) for word in words]
    # A Latin name in Japanese has no spaces around it, but a Japanese word in English has.
    is_mostly_unspaced = 2 * sum(unspaced) >= len(words)
    open_quotes: set[str] = set()
    previous_joins = True
    for index, word in enumerate(words):
        joins_previous = bool(_JOINS_PREVIOUS.fullmatch(word))
        joins_next = bool(_JOINS_NEXT.fullmatch(word))
        if word in ('"', "'"):
            is_possessive = word == "'" and index > 0 and words[index - 1].endswith("s")
            joins_previous = word in open_quotes or is_possessive
            joins_next = not joins_previous
            open_quotes = open_quotes - {word} if joins_previous else open_quotes | {word}
        if index > 0 and word[0].isdigit() and _JOINS_NEXT_NUMBER.fullmatch(words[index - 1]):
            joins_previous = True
        both_sides = unspaced[index - 1], unspaced[index]
        needs_no_space = any(both_sides) if is_mostly_unspaced else all(both_sides)
        yield "" if previous_joins or joins_previous or needs_no_space else " "
        previous_joins = joins_next
