"""The passages of a corpus that use a word, in any of its forms."""

import bisect
import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxemb.errors import InputError
from jaxemb.formats.texts import Words
from jaxemb.text.phrases import find_phrase, split_clitics
from jaxemb.text.words import Span, StringOrWords, as_string, split_sentences, word_spans

_MAX_CHARACTERS = 1000  # A longer passage is cut into windows.
_MAX_USES = 20  # So is a sentence with more uses, so that a limit on sentences bounds the work.
_WINDOW = 100  # A window has so many characters on each side of its uses.
_NEAR = 400  # Uses within so many characters share a window, so that the model reads it once.


class Passage(NamedTuple):
    """A line or a part of one, and where the uses are in it."""

    line: int
    text: StringOrWords
    string: str
    """The text, or its words with a space between each two."""
    spans: list[Span]

    @classmethod
    def of_every_word(cls, line: int, text: StringOrWords) -> "Passage":
        return cls(line, text, as_string(text), word_spans(text))

    def window(self, spans: list[Span]) -> "Passage":
        """Some of the uses, and the words around them."""
        start, end = spans[0][0], spans[-1][1]
        left, right = max(start - _WINDOW, 0), end + _WINDOW
        if left > 0:
            left = max(left, self.string.find(" ", left, start) + 1)
        if right < len(self.string) and " " in self.string[end:right]:
            right = self.string.rfind(" ", end, right)
        return self._slice(left, right, spans)

    def describe(self, span: Span) -> dict[str, Any]:
        """The columns that say where a use is, with the whole passage if that is short enough."""
        is_long = len(self.string) > _MAX_CHARACTERS
        shown = self.window([span]) if is_long else self._replace(spans=[span])
        line, _, text, [(start, end)] = shown
        return {"text": text, "word": text[start:end], "line": line, "start": start, "end": end}

    def sentences(self) -> Iterator["Passage"]:
        """The sentences that have a use. A very long one gives a passage for each use."""
        for sentence in self._split() if isinstance(self.text, str) else [self]:
            if len(sentence.string) > _MAX_CHARACTERS or len(sentence.spans) > _MAX_USES:
                yield from sentence._each_use()
            else:
                yield sentence

    def _each_use(self) -> Iterator["Passage"]:
        first = 0
        while first < len(self.spans):
            last = bisect.bisect_left(self.spans, (self.spans[first][0] + _NEAR, 0))
            window = self.window(self.spans[first:last])
            yield from (window._replace(spans=[span]) for span in window.spans)
            first = last

    def _split(self) -> Iterator["Passage"]:
        start = None
        end = uses_done = 0
        for sentence in split_sentences(self.string):
            position = self.string.index(sentence, end)
            start = position if start is None else start
            end = position + len(sentence)
            uses_begun = bisect.bisect_left(self.spans, (end, 0))
            if spans := self.spans[uses_done:uses_begun]:
                if spans[-1][1] > end:  # No sentence ends inside a use, such as "Yahoo! Mail".
                    continue
                yield self._slice(start, end, spans)
            start = None
            uses_done = uses_begun

    def _slice(self, left: int, right: int, spans: list[Span]) -> "Passage":
        string = self.string[left:right]
        text = string if isinstance(self.text, str) else Words(string.split(" "))
        moved = [(start - left, end - left) for start, end in spans]
        return Passage(self.line, text, string, moved)


class Forms:
    """What counts as a use: a word or phrase, or any of a list of them."""

    def __init__(self, word: str | Iterable[str], match_case: bool):
        forms = [word] if isinstance(word, str) or not isinstance(word, Iterable) else list(word)
        if not forms or not all(isinstance(form, str) and form.strip() for form in forms):
            raise InputError(f"Expected a word, a phrase or a list of them, not {word!r:.80}.")
        self.forms = forms
        self._match_case = match_case

    def __str__(self) -> str:
        return " or ".join(f"'{form}'" for form in self.forms)

    def passages(self, lines: Iterable[StringOrWords]) -> Iterator[Passage]:
        """The lines that have a use."""
        found = itertools.starmap(self.find, enumerate(lines))
        return (passage for passage in found if passage.spans)

    def find(self, line: int, text: StringOrWords) -> Passage:
        """Where uses overlap, the first wins, and then the longest."""
        string = as_string(text)
        found: list[Span] = []
        for form in self.forms:
            found += find_phrase(form, string, match_case=self._match_case)
        if found and not isinstance(text, str):  # The user has said what the words are.
            words = split_clitics(string, word_spans(text))
            edges = set(itertools.chain.from_iterable(words))
            found = [span for span in found if edges.issuperset(span)]
        spans: list[Span] = []
        for start, end in sorted(found, key=lambda span: (span[0], -span[1])):
            if not spans or start >= spans[-1][1]:
                spans.append((start, end))
        return Passage(line, text, string, spans)


def _identity(passage: Passage) -> bytes:
    """Repeats count once: a repeated sentence would be a cluster of its own."""
    return ascii((passage.string, passage.spans)).encode()


def first_distinct(passages: Iterable[Passage], count: int) -> list[Passage]:
    kept: dict[bytes, Passage] = {}
    for passage in passages:
        kept.setdefault(_identity(passage), passage)
        if len(kept) == count:
            break
    return list(kept.values())


class RandomPassages:
    """Keeps those whose hashes are highest.

    So each is as likely as any other, wherever it stands and however often it is repeated, and no
    more than `count` are in memory.
    """

    def __init__(self, count: int, seed: int):
        if not isinstance(seed, int | np.integer):
            raise InputError(f"seed must be a whole number, not {seed!r}.")
        self._count, self._seed = count, seed
        self._kept: dict[bytes, Passage] = {}
        self._ranks: list[bytes] = []

    def add(self, passage: Passage) -> None:
        rank = hashlib.blake2b(b"%d %s" % (self._seed, _identity(passage)), digest_size=16).digest()
        if rank not in self._kept:
            self._kept[rank] = passage
            heapq.heappush(self._ranks, rank)
            if len(self._ranks) > self._count:
                del self._kept[heapq.heappop(self._ranks)]

    def passages(self) -> list[Passage]:
        """From the highest down."""
        return [self._kept[rank] for rank in sorted(self._ranks, reverse=True)]
