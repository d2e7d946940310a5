"""Finding a word or a phrase in a text."""

import re
from collections.abc import Iterable, Iterator

from jaxemb.errors import InputError
from jaxemb.text.words import Span, word_spans

_WITH_CLITICS = re.compile(
    r"""(?xi)
    (   # French, Italian and Catalan drop a vowel before another: l'amour, dell'arte
        (?: [cdjlmnstv] | (?:jus|lors|puis|quoi)?qu | (?:a|co|da|de|ne|que|su)ll | un | quest )
        ['’] (?=[aeiouyhàâäæéèêëíìîïóòôöœúùûü])
    )?
    (.+?)
    (   # English: isn't, but not can't or won't, whose stems are no words
        (?<!^ca)(?<!^wo)(?<!^ai)(?<!^sha) n['’]t
    )?
    ( ['’] (?:s|d|m|ll|re|ve) )?
    """
)


def part_clitics(text: str, words: Iterable[Span]) -> Iterator[Span]:
    """The spans of `words`, with each clitic in a span of its own: `world`, `'s`; `l'`, `amour`."""
    for start, end in words:
        word = text[start:end]
        if ("'" in word or "’" in word) and (parts := _WITH_CLITICS.fullmatch(word)):
            spans = (parts.span(group) for group, part in enumerate(parts.groups(), 1) if part)
            yield from ((start + first, start + last) for first, last in spans)
        else:
            yield start, end


def find_phrase(phrase: str, text: str, *, match_case: bool = False) -> list[Span]:
    """Where `text` uses a word or phrase, from left to right, without overlaps.

    Only whole words match, though they may be joined to a clitic: `world` is found in `world's`,
    but not in `worldly`. Any white space may stand between the words.
    """

    def spelling(string: str) -> str:
        return (string if match_case else string.casefold()).replace("’", "'")

    wanted = [spelling(phrase[start:end]) for start, end in _parts(phrase)]
    if not wanted:
        raise InputError(f"Expected a word or phrase to find, not {phrase!r}.")
    if max(wanted, key=len) not in spelling(text):  # far quicker than cutting the text into words
        return []
    # With one space around each word, a search for characters is a search for whole words.
    spans = _parts(text)
    words = spelling(" ".join(["", *(text[start:end] for start, end in spans), ""]))
    needle = " ".join(["", *wanted, ""])
    found, offset, number = [], 0, 0
    while (match := words.find(needle, offset)) >= 0:
        first = number + words.count(" ", offset, match)
        offset, number = match + len(needle) - 1, first + len(wanted)
        found.append((spans[first][0], spans[number - 1][1]))
    return found


def _parts(text: str) -> list[Span]:
    return list(part_clitics(text, word_spans(text)))
