"""Which pieces make up which word."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.text.subwords import Pieces
from jaxemb.text.words import Span


class Alignment(NamedTuple):
    pieces: Pieces
    ranges: Int[np.ndarray, "words 2"]
    """For each word, its first piece and one past its last. Never empty; neighbours may overlap."""
    unknown_words: int
    """How many words gave no piece, and were given the unknown one."""


def align(words: Sequence[Span], pieces: Pieces, unknown: int) -> Alignment:
    """Give each word the pieces whose characters overlap its own."""
    spans = np.array(words, np.int64).reshape(-1, 2)
    # Normalisation can reorder accents, so the offsets are only nearly sorted.
    starts, ends = np.maximum.accumulate(pieces.spans, axis=0).T
    first = np.searchsorted(ends, spans[:, 0], side="right")
    last = np.searchsorted(starts, spans[:, 1], side="left")
    bare = last <= first
    if bare.any():
        pieces = Pieces(
            np.insert(pieces.ids, first[bare], unknown),
            np.insert(pieces.spans, first[bare], spans[bare], axis=0),
        )
        earlier: np.ndarray = np.cumsum(bare) - bare
        first, last = first + earlier, np.where(bare, first + 1, last) + earlier
    return Alignment(pieces, np.stack([first, last], axis=1), int(bare.sum()))
