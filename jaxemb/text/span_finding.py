"""Finding the character offsets of a span that is given by offsets, word indices or a phrase."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence

import numpy as np

from jaxemb.errors import InputError, suggestion
from jaxemb.text.phrases import PhraseIndex, split_clitics
from jaxemb.text.words import Span, StringOrWords, Text

Target = Span | str | int | slice | range
"""Characters from start to end, a word or phrase to find, or words by their numbers."""


def one_for_each(targets: Target | Iterable[Target], count: int) -> Iterable[object] | str:
    """The targets of `count` texts. One phrase, number or slice goes with every text."""
    if isinstance(targets, int | np.integer | slice):
        return [targets] * count
    if isinstance(targets, range):
        return [targets] if count == 1 else targets
    is_two_numbers = isinstance(targets, Sequence | np.ndarray) and _as_span(targets)
    if is_two_numbers and (count == 1 or isinstance(targets, tuple)):
        return [targets]
    return targets


def _as_span(target: object) -> Span | None:
    try:
        start, end = map(operator.index, target)  # type: ignore[call-overload]
    except (TypeError, ValueError):
        return None
    return start, end


class SpanFinder:
    """For one text or pair. Its spans are in the string that the model reads."""

    def __init__(self, text: StringOrWords, pair: StringOrWords | None):
        self._parts = [Text.of(each) for each in (text, pair) if each is not None]
        self._text = functools.reduce(Text.followed_by, self._parts)
        # Our string for a list of words begins with a space, which the user does not count.
        self._offset = int(self._parts[0].from_words)
        self._indices: dict[bool, PhraseIndex] = {}

    def find(self, target: object, row: int) -> list[Span]:
        """One span, or for a phrase that is repeated its first two uses."""
        if isinstance(target, str):
            return self._uses(target, row)
        if isinstance(target, int | np.integer | slice | range) and not isinstance(target, bool):
            return [self._words(target, row)]
        span = _as_span(target)
        if not span:
            raise InputError(
                f"Span {row} must be (start, end) or a phrase, or a word's number or a slice of"
                f" words, not {target!r:.60}."
            )
        return [self._characters(span, row)]

    def _uses(self, phrase: str, row: int) -> list[Span]:
        for match_case in (True, False):
            if match_case not in self._indices:
                self._indices[match_case] = PhraseIndex(self._text.string, match_case)
            uses = list(itertools.islice(self._indices[match_case].find(phrase), 2))
            if uses:
                return uses
        raise InputError(
            f"Text {row} does not have {phrase!r:.60} as whole words."
            f"{suggestion(phrase, self._text.words)} For a part of a word, give (start, end)."
        )

    def _words(self, target: int | np.integer | slice | range, row: int) -> Span:
        count = len(self._text.words)
        if isinstance(target, slice | range):
            bounds = target.start or 0, count if target.stop is None else target.stop
            indices = _as_span(bounds) if target.step in (None, 1) else None
        else:
            indices = int(target), count if target == -1 else int(target) + 1
        first, end = (index + count if index < 0 else index for index in indices or (0, 0))
        if not 0 <= first < end <= count:
            raise InputError(
                f"Span {row}, {target!r:.60}, must name a word of its text, or words in a row. The"
                f" text has {count:,} word(s), numbered from 0."
            )
        return self._text.spans[first][0], self._text.spans[end - 1][1]

    def _characters(self, span: Span, row: int) -> Span:
        string = self._text.string
        start, end = (position + self._offset for position in span)
        is_inside = self._offset <= start < end <= len(string)
        selected = string[start:end] if is_inside else ""
        if is_inside and self._splits_a_listed_word(start, end):
            raise InputError(
                f"Span {row}, {span}, counts characters, and {selected!r:.40} is not whole words of"
                f" its list. For words by their numbers, give slice{span}, or one word's number."
            )
        if not selected.strip():
            raise InputError(
                f"Span {row}, {span}, holds no word of its text, which has"
                f" {len(string) - self._offset:,} characters. A span counts characters, from its"
                " start up to but not including its end."
            )
        # A piece may own the space before it, so a space at either end would bring in a neighbour.
        return end - len(selected.lstrip()), start + len(selected.rstrip())

    def _splits_a_listed_word(self, start: int, end: int) -> bool:
        """Whether a span cuts into a word of a list, anywhere but at a clitic."""
        if not self._text.from_words:
            return False
        first = self._parts[0]
        last = self._parts[-1]
        part_at_start = first if start < len(first.string) else last
        part_at_end = first if end <= len(first.string) else last
        starts, ends = self._edges
        cuts_at_start = part_at_start.from_words and start not in starts
        return cuts_at_start or (part_at_end.from_words and end not in ends)

    @functools.cached_property
    def _edges(self) -> tuple[set[int], set[int]]:
        spans = list(split_clitics(self._text.string, self._text.spans))
        return {start for start, _ in spans}, {end for _, end in spans}
