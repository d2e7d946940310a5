"""Growing a vocabulary by merging pairs of symbols, with the same result on every run."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxemb.errors import ConfigError
from jaxemb.text.tokenizers import BERT_SPECIAL_TOKENS, Tokenizer, builders

_MAX_DISTINCT_WORDS = 1_000_000  # Words that are rarer than these change no merge.
_MAX_WORD_CHARACTERS = 100  # WordPiece reads a longer word as unknown.
Pair = tuple[int, int]


class Merged(NamedTuple):
    left: str
    right: str
    piece: str


def letters(word: str, prefix: str) -> list[str]:
    """A word's symbols before any merge. WordPiece gives all but the first a prefix."""
    return [word[0], *(prefix + letter for letter in word[1:])]


class _Pairs:
    """The words as lists of symbols, with counts of symbols and adjacent pairs kept current."""

    def __init__(self, counts: Mapping[str, int], prefix: str):
        self._prefix = prefix
        self.symbols: list[str] = []
        self._symbol_ids: dict[str, int] = {}
        self._slots: dict[Pair, int] = {}
        self._words_with: defaultdict[Pair, set[int]] = defaultdict(set)
        # Arrays, so that all pairs can be scored at once. They double when full.
        self.symbol_counts = np.zeros(1024, np.int64)
        self.pair_counts = np.zeros(1024, np.int64)
        self.pairs = np.zeros((1024, 2), np.int64)
        self._words = [
            [self._symbol(letter) for letter in letters(word, prefix)] for word in counts
        ]
        self._weights = list(counts.values())
        changes: Counter[Pair] = Counter()
        for index, (word, weight) in enumerate(zip(self._words, self._weights, strict=True)):
            np.add.at(self.symbol_counts, word, weight)
            for pair in itertools.pairwise(word):
                changes[pair] += weight
                self._words_with[pair].add(index)
        self._apply(changes)

    def _symbol(self, name: str) -> int:
        if name not in self._symbol_ids:
            self._symbol_ids[name] = len(self.symbols)
            self.symbols.append(name)
            self.symbol_counts = _with_room(self.symbol_counts, len(self.symbols))
        return self._symbol_ids[name]

    def _apply(self, changes: Counter[Pair]) -> None:
        slots = [self._slots.setdefault(pair, len(self._slots)) for pair in changes]
        self.pairs = _with_room(self.pairs, len(self._slots))
        self.pair_counts = _with_room(self.pair_counts, len(self._slots))
        if slots:
            self.pairs[slots] = list(changes)
            self.pair_counts[slots] += list(changes.values())

    def merge(self, left: int, right: int) -> Merged:
        name = self.symbols[left] + self.symbols[right].removeprefix(self._prefix)
        joined = self._symbol(name)
        merges = 0
        changes: Counter[Pair] = Counter()
        for index in self._words_with.pop((left, right)):
            old = self._words[index]
            weight = self._weights[index]
            new: list[int] = []
            for symbol in old:
                if symbol == right and new and new[-1] == left:
                    new[-1] = joined
                else:
                    new.append(symbol)
            for pair in itertools.pairwise(old):
                changes[pair] -= weight
            for pair in itertools.pairwise(new):
                changes[pair] += weight
                if joined in pair:
                    self._words_with[pair].add(index)
            self._words[index] = new
            merges += weight * (len(old) - len(new))
        np.add.at(self.symbol_counts, [left, right, joined], [-merges, -merges, merges])
        self._apply(changes)
        return Merged(self.symbols[left], self.symbols[right], name)


def _with_room(array: np.ndarray, size: int) -> np.ndarray:
    while len(array) < size:
        array = np.concatenate([array, np.zeros_like(array)])
    return array


def merge_pairs(counts: Mapping[str, int], prefix: str, by_likelihood: bool) -> Iterator[Merged]:
    """Merge the best pair again and again. Ties go alphabetically.

    For BPE the best is the most frequent. For WordPiece it is the one that most raises the
    words' likelihood, taken as count(ab) * log(p(ab) / (p(a) p(b))).
    """
    state = _Pairs(counts, prefix)
    min_count = int(state.pair_counts.max())
    while min_count:
        slots = np.flatnonzero(state.pair_counts >= min_count)
        gains = state.pair_counts[slots].astype(np.float64)
        max_gain_per_count = 1.0
        if by_likelihood:
            total = int(state.symbol_counts.sum())
            apart = state.symbol_counts[state.pairs[slots]].astype(np.float64).prod(axis=1)
            gains *= np.log(gains * total / apart)
            max_gain_per_count = math.log(total)
        best = gains.max(initial=-math.inf)
        # Pairs rarer than `min_count` need no scoring, as long as they could not win.
        if not len(slots) or (min_count > 1 and best < min_count * max_gain_per_count):
            min_count //= 2
            continue
        tied = state.pairs[slots[gains == best]].tolist()
        left, right = min(tied, key=lambda pair: [state.symbols[symbol] for symbol in pair])
        yield state.merge(left, right)


def too_small(size: int, least: int) -> ConfigError:
    return ConfigError(
        f"A vocabulary of {size:,} cannot hold this corpus's characters:"
        f" the least size is {least:,}."
    )


def train_by_merging(
    counts: Mapping[str, int], size: int, is_wordpiece: bool, lowercase: bool, strip_accents: bool
) -> Tokenizer:
    """A tokenizer of at most `size` pieces, from counts of the strings between white space."""
    splitter = Tokenizer.wordpiece([], lowercase, strip_accents)
    words: Counter[str] = Counter()
    for string, count in counts.items():
        for word in splitter.normalized_words(string):
            words[word[:_MAX_WORD_CHARACTERS]] += count
    prefix = "##" if is_wordpiece else ""
    alphabet = sorted({letter for word in words for letter in letters(word, prefix)})
    pieces = dict.fromkeys([*BERT_SPECIAL_TOKENS, *alphabet])
    if size < len(pieces):
        raise too_small(size, len(pieces))
    best = merge_pairs(dict(words.most_common(_MAX_DISTINCT_WORDS)), prefix, is_wordpiece)
    merges = []
    while len(pieces) < size and (merged := next(best, None)):
        pieces[merged.piece] = None
        merges.append((merged.left, merged.right))
    if is_wordpiece:
        return Tokenizer.wordpiece(list(pieces), lowercase, strip_accents)
    return Tokenizer(builders.bpe(list(pieces), merges, lowercase, strip_accents))
