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


def align(
    word_spans: Sequence[Sequence[Span]], pieces: Sequence[Pieces], unknown: int
) -> list[Alignment]:
    """Gives each word of each text the pieces whose characters overlap its own."""
    if not word_spans:
        return []
    word_counts = [len(spans) for spans in word_spans]
    piece_counts = [len(each.ids) for each in pieces]
    flatten = itertools.chain.from_iterable
    words = np.fromiter(flatten(flatten(word_spans)), np.int64).reshape(-1, 2)
    piece_spans = np.concatenate([each.spans for each in pieces])

    # The texts are set far apart on one axis, so that one search serves them all.
    origins = np.arange(len(word_spans))[:, None] << 32
    piece_spans = piece_spans + origins.repeat(piece_counts, axis=0)
    ranges = overlapping(piece_spans, words + origins.repeat(word_counts, axis=0))
    earlier_pieces = np.cumsum(piece_counts) - piece_counts
    ranges -= earlier_pieces.repeat(word_counts)[:, None]

    bounds = [0, *itertools.accumulate(word_counts)]
    slices = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
    aligned = [Alignment(each, ranges[own], 0) for each, own in zip(pieces, slices, strict=True)]
    words_without_pieces = np.flatnonzero(ranges[:, 1] <= ranges[:, 0])
    for text in set(np.searchsorted(bounds, words_without_pieces, side="right") - 1):
        aligned[text] = _insert_unknown(aligned[text], words[slices[text]], unknown)
    return aligned


def _insert_unknown(
    alignment: Alignment, words: Int[np.ndarray, "words 2"], unknown: int
) -> Alignment:
    """Gives the unknown token to each word that has no piece."""
    first, last = alignment.ranges.T
    is_empty = last <= first
    ids = np.insert(alignment.pieces.ids, first[is_empty], unknown)
    spans = np.insert(alignment.pieces.spans, first[is_empty], words[is_empty], axis=0)
    inserted_before = np.cumsum(is_empty) - is_empty
    ranges = np.stack([first, np.maximum(last, first + 1)], axis=1) + inserted_before[:, None]
    return Alignment(Pieces(ids, spans), ranges, int(is_empty.sum()))


def overlapping(
    pieces: Int[np.ndarray, "pieces 2"], spans: Sequence[Span] | np.ndarray
) -> Int[np.ndarray, "spans 2"]:
    """For each span, the first piece that shares a character with it, and one past the last."""
    # Normalization can reorder accents, so the offsets are only nearly sorted.
    piece_starts, piece_ends = np.maximum.accumulate(pieces, axis=0).T
    starts, ends = np.asarray(spans).T
    first = np.searchsorted(piece_ends, starts, side="right")
    last = np.searchsorted(piece_starts, ends, side="left")
    return np.stack([first, last], axis=1)
