"""Overlapping windows over a text that is longer than a model can read."""

import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Window(NamedTuple):
    seen: slice
    kept: slice
    """The pieces whose vectors come from this window. Those of all windows tile the text."""


def make_windows(
    count: int, size: int, word_starts: Int[np.ndarray, "words"], causal: bool = False
) -> list[Window]:
    """Windows that overlap by at least half, each keeping the words nearest to its centre.

    A causal model gains only from what comes before, so there a window keeps all it can.
    """
    if count <= size:
        return [Window(slice(0, count), slice(0, count))]
    steps = -(-(count - size) // max(size // 2, 1))
    starts = np.arange(steps + 1) * (count - size) // steps
    ideal = starts[:-1] + size if causal else (starts[:-1] + starts[1:] + size) // 2

    # Move each cut to the nearest start of a word, if both windows reach that far.
    boundaries = np.concatenate([[0], word_starts, [count]])
    after = np.searchsorted(boundaries, ideal)
    earlier, later = boundaries[after - 1], boundaries[after]
    nearest = np.where(ideal - earlier < later - ideal, earlier, later)
    is_shared = (starts[1:] <= nearest) & (nearest <= starts[:-1] + size)
    cuts = [0, *np.maximum.accumulate(np.where(is_shared, nearest, ideal)).tolist(), count]
    return [
        Window(slice(start, start + size), slice(*kept))
        for start, kept in zip(starts.tolist(), itertools.pairwise(cuts), strict=True)
    ]
