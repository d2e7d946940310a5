"""Which pieces make up which word."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.text.tokenizers import Pieces
from jaxemb.text.words import Span


class Alignment(NamedTuple):
    pieces: Pieces
    ranges: Int[np.ndarray, "words 2"]
    """For each word, its first piece and one past its last. Never empty; neighbours may overlap."""
    unknown_words: int
    """How many words gave no piece, and were given the unknown one."""


def align(texts: Sequence[Sequence[Span]], cut: Sequence[Pieces], unknown: int) -> list[Alignment]:
    """Give each word of each text the pieces whose characters overlap its own."""
    if not texts:
        return []
    # The texts are set far apart on one axis, so that one search serves them all.
    word_counts, piece_counts = list(map(len, texts)), [len(pieces.ids) for pieces in cut]
    origins = np.arange(len(texts))[:, None] << 32
    ends_of_words = itertools.chain.from_iterable(itertools.chain.from_iterable(texts))
    words = np.fromiter(ends_of_words, np.int64).reshape(-1, 2)
    places = words + origins.repeat(word_counts, axis=0)
    spans = np.concatenate([pieces.spans for pieces in cut]) + origins.repeat(piece_counts, axis=0)
    first, last = overlapping(spans, places).T
    earlier_pieces = np.repeat(np.cumsum(piece_counts) - piece_counts, word_counts)
    ranges = np.stack([first, last], axis=1) - earlier_pieces[:, None]

    bounds = [0, *itertools.accumulate(word_counts)]
    parts = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    aligned = [Alignment(pieces, ranges[part], 0) for pieces, part in zip(cut, parts, strict=True)]
    for text in set(np.searchsorted(bounds, np.flatnonzero(last <= first), side="right") - 1):
        aligned[text] = _fill_bare_words(aligned[text], words[parts[text]], unknown)
    return aligned


def _fill_bare_words(
    alignment: Alignment, words: Int[np.ndarray, "words 2"], unknown: int
) -> Alignment:
    (ids, spans), (first, last) = alignment.pieces, alignment.ranges.T
    bare = last <= first
    pieces = Pieces(
        np.insert(ids, first[bare], unknown), np.insert(spans, first[bare], words[bare], axis=0)
    )
    earlier = np.cumsum(bare) - bare
    ranges = np.stack([first, np.where(bare, first + 1, last)], axis=1) + earlier[:, None]
    return Alignment(pieces, ranges, int(bare.sum()))


def overlapping(
    pieces: Int[np.ndarray, "pieces 2"], spans: Sequence[Span] | np.ndarray
) -> Int[np.ndarray, "spans 2"]:
    """For each span, the first piece that shares a character with it, and one past the last."""
    # Normalisation can reorder accents, so the offsets are only nearly sorted.
    (starts, ends), places = np.maximum.accumulate(pieces, axis=0).T, np.asarray(spans)
    first = np.searchsorted(ends, places[:, 0], side="right")
    return np.stack([first, np.searchsorted(starts, places[:, 1], side="left")], axis=1)
