"""Windows over a text that is longer than a model can read."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int


class Window(NamedTuple):
    seen: slice
    kept: slice
    """The tokens whose vectors come from this window. Those of all windows tile the text."""


def make_windows(
    count: int, size: int, word_starts: Int[np.ndarray, "words"], causal: bool = False
) -> list[Window]:
    """Windows over `count` tokens that overlap by at least half. Each keeps its central words.

    A causal model gains only from what comes before, so there a window keeps all it can.
    """
    if count <= size:
        return [Window(slice(0, count), slice(0, count))]
    num_steps = math.ceil((count - size) / max(size // 2, 1))
    starts = np.arange(num_steps + 1) * (count - size) // num_steps
    overlap_starts, overlap_ends = starts[1:], starts[:-1] + size
    ideal_cuts = overlap_ends if causal else (overlap_starts + overlap_ends) // 2

    # Each cut moves to the nearest start of a word, if both windows reach that far.
    nearest = _nearest(np.concatenate([[0], word_starts, [count]]), ideal_cuts)
    is_in_both = (overlap_starts <= nearest) & (nearest <= overlap_ends)
    cuts = np.maximum.accumulate(np.where(is_in_both, nearest, ideal_cuts))

    kept = itertools.pairwise([0, *cuts.tolist(), count])
    return [
        Window(slice(start, start + size), slice(*bounds))
        for start, bounds in zip(starts.tolist(), kept, strict=True)
    ]


def disjoint_window_bounds(
    count: int, size: int, sentence_starts: np.ndarray, word_starts: np.ndarray
) -> list[int]:
    """The bounds, from 0 to `count`, of windows that do not overlap.

    A window ends before a sentence, or else before a word, if that leaves it more than half full.
    """
    bounds = [0]
    while bounds[-1] + size < count:
        limit = bounds[-1] + size
        latest_starts = [
            int(starts[np.searchsorted(starts, limit, side="right") - 1])
            for starts in (sentence_starts, word_starts)
        ]
        good_cuts = [cut for cut in latest_starts if limit - size // 2 < cut <= limit]
        bounds.append(good_cuts[0] if good_cuts else limit)
    return [*bounds, count]


def _nearest(boundaries: np.ndarray, positions: np.ndarray) -> np.ndarray:
    following = np.searchsorted(boundaries, positions)
    earlier, later = boundaries[following - 1], boundaries[following]
    return np.where(positions - earlier < later - positions, earlier, later)
