"""word2vec's batches: stretches of subsampled text, each word's window, and noise words.

Rare words are taken out and frequent ones thinned before the windows are cut. Each row then holds
a fixed number of the words that are left, so none of a step's work is padding.
"""

import math
from typing import TypedDict

import numpy as np
from jaxtyping import Float, Int

from jaxemb.data.corpus import BEGINS_SENTENCE, BLOCK_TOKENS, FLAG_BITS, Corpus
from jaxemb.data.sampling import Rows, pick
from jaxemb.errors import InputError
from jaxemb.text.word_vocabulary import WordVocabulary

_MOST_COUNTED = 1 << 28  # tokens. A larger corpus is counted in evenly spaced stretches
_COUNTED_AT_ONCE = 1 << 20
_GOLDEN = (math.sqrt(5) - 1) / 2


class ContextBatch(TypedDict):
    """A row's centres are its `words` without a margin of one window at each end."""

    words: Int[np.ndarray, "rows words"]
    lines: Int[np.ndarray, "rows words"]
    """Equal for the words of one line, and 0 where there is no word."""
    radii: Int[np.ndarray, "rows centres"]
    """How far each centre's window reaches."""
    noise: Int[np.ndarray, "rows noise"]
    """Words drawn by frequency to the power of 3/4, which the row's centres share."""
    shares: Float[np.ndarray, "rows words+noise 2"]
    """Each word's share of all centres, and of all noise."""
    batch_centres: Float[np.ndarray, "rows 1"]
    """How many centres the whole batch has, on all hosts and in all its parts."""


def noise_size(length: int) -> int:
    """How many noise words a row of so many centres has."""
    return math.ceil(1.5 * length)


def count_words(corpus: Corpus) -> Float[np.ndarray, "vocabulary"]:
    """Each known word's uses. The markers and the unknown word have none."""
    size = len(corpus.vocabulary)
    step = math.ceil(corpus.size / _MOST_COUNTED) * _COUNTED_AT_ONCE
    counts, seen = np.zeros(size + 1), 0
    for start in range(0, corpus.size, step):
        ids = (
            corpus.tokens(np.arange(start, min(start + _COUNTED_AT_ONCE, corpus.size))) >> FLAG_BITS
        )
        counts += np.bincount(np.minimum(ids, size), minlength=size + 1)
        seen += len(ids)
    counts[: len(WordVocabulary.MARKERS)] = 0
    return counts[:-1] * corpus.size / seen


def survival(counts: np.ndarray, threshold: float | None) -> Float[np.ndarray, "vocabulary"]:
    """The chance that a use of each word is kept."""
    ratio = (threshold or 1) * counts.sum() / np.maximum(counts, 1)
    chances = np.minimum(np.sqrt(ratio) + ratio, 1)
    chances[: len(WordVocabulary.MARKERS)] = 0
    return chances


class Contexts:
    def __init__(self, corpus: Corpus, window: int, threshold: float | None):
        self._corpus, self._window = corpus, window
        counts = count_words(corpus)
        if not counts.any():
            raise InputError(f"The text in {corpus.folder} has no word of the model's vocabulary.")
        self._survival = np.append(survival(counts, threshold), 0)  # an id past the end is unknown
        kept, noise = counts * self._survival[:-1], counts**0.75
        self._kept_share = kept.sum() / corpus.size
        self._shares = np.stack([kept / kept.sum(), noise / noise.sum()], 1).astype(np.float32)
        self._noise_ends = np.cumsum(noise) / noise.sum()

    def count_rows(self, length: int) -> float:
        return self._corpus.size * self._kept_share / length

    def batch(self, rows: Rows, length: int) -> ContextBatch:
        words, lines = self._kept_words(rows, length)
        draws = rows.uniform("windows", length + noise_size(length))
        noise = np.searchsorted(self._noise_ends[:-1], draws[:, length:], side="right")
        return {
            "words": words,
            "lines": lines,
            "radii": (1 + pick(draws[:, :length], self._window)).astype(np.int32),
            "noise": noise.astype(np.int32),
            "shares": self._shares[np.hstack([words, noise])],
            "batch_centres": np.full((len(rows), 1), rows.batch_size * length, np.float32),
        }

    def _kept_words(self, rows: Rows, length: int) -> tuple[np.ndarray, np.ndarray]:
        corpus, width = self._corpus, length + 2 * self._window
        count = math.ceil(self.count_rows(length))
        stride = corpus.size / count
        block = max(int(BLOCK_TOKENS / stride), 1) if corpus.block_tokens else None
        places, live = rows.examples(count, block)
        # A row covers its stride only on average, so each epoch begins the rows somewhere else.
        starts = ((places + rows.numbers // count * _GOLDEN % 1) * stride).astype(np.int64)
        reach = min(math.ceil(1.5 * width / self._kept_share), corpus.size, BLOCK_TOKENS)
        tokens = corpus.tokens((starts[:, None] + np.arange(reach)) % corpus.size)
        ids = np.minimum(tokens >> FLAG_BITS, len(self._survival) - 1)
        is_kept = (rows.uniform("subsampling", reach) < self._survival[ids]) & live[:, None]
        slots = np.cumsum(is_kept, axis=1) - 1
        row, column = np.nonzero(is_kept & (slots < width))
        words, lines = np.zeros((2, len(rows), width), np.int32)
        words[row, slots[row, column]] = ids[row, column]
        lines[row, slots[row, column]] = 1 + np.cumsum(tokens & BEGINS_SENTENCE > 0, 1)[row, column]
        return words, lines
