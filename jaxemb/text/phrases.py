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


def split_clitics(text: str, words: Iterable[Span]) -> Iterator[Span]:
    """The spans of `words`, with each clitic in a span of its own: `world`, `'s`; `l'`, `amour`."""
    for start, end in words:
        word = text[start:end]
        parts = _WITH_CLITICS.fullmatch(word) if "'" in word or "’" in word else None
        if parts:
            spans = (parts.span(group) for group, part in enumerate(parts.groups(), 1) if part)
            yield from ((start + first, start + last) for first, last in spans)
        else:
            yield start, end


def find_phrase(phrase: str, text: str, *, match_case: bool = False) -> list[Span]:
    """Where `text` uses a word or phrase, from left to right, without overlaps.

    Only whole words match, though they may be joined to a clitic: `world` is found in `world's`,
    but not in `worldly`. Any white space may stand between the words.
    """
    # This is far quicker than splitting the text.
    if longest_word(phrase, match_case) not in _normalized(text, match_case):
        return []
    return list(PhraseIndex(text, match_case).find(phrase))


class PhraseIndex:
    """A text that is cut into words once, to find many phrases in it as `find_phrase` does."""

    def __init__(self, text: str, match_case: bool):
        self._match_case = match_case
        self._spans = _words_and_clitics(text)
        self._words = [_normalized(text[start:end], match_case) for start, end in self._spans]
        self._positions: dict[str, list[int]] = {}
        for position, word in enumerate(self._words):
            self._positions.setdefault(word, []).append(position)

    def find(self, phrase: str) -> Iterator[Span]:
        wanted = _wanted_words(phrase, self._match_case)
        positions = [self._positions.get(word, []) for word in wanted]
        rarest = min(range(len(wanted)), key=lambda index: len(positions[index]))
        previous_end = 0
        for position in positions[rarest]:
            first = position - rarest
            end = first + len(wanted)
            if first >= previous_end and self._words[first:end] == wanted:
                yield self._spans[first][0], self._spans[end - 1][1]
                previous_end = end


def words_to_match(text: str, match_case: bool) -> list[str]:
    """A text's words and clitics, in the form in which they are compared."""
    return [_normalized(text[start:end], match_case) for start, end in _words_and_clitics(text)]


def longest_word(phrase: str, match_case: bool) -> str:
    """A text that has the phrase has this among its `words_to_match`."""
    return max(_wanted_words(phrase, match_case), key=len)


def _wanted_words(phrase: str, match_case: bool) -> list[str]:
    words = words_to_match(phrase, match_case)
    if not words:
        raise InputError(f"Expected a word or phrase to find, not {phrase!r}.")
    return words


def _normalized(string: str, match_case: bool) -> str:
    return (string if match_case else string.casefold()).replace("’", "'")


def _words_and_clitics(text: str) -> list[Span]:
    return list(split_clitics(text, word_spans(text)))
