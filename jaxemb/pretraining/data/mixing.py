"""Sharing the rows of each batch among several corpora, by their weights."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxemb.errors import ConfigError
from jaxemb.pretraining.data.sampling import Rows


def _rows_so_far(rows: int, weights: Sequence[float]) -> list[int]:
    """How many of a run's first `rows` each corpus gets. No count falls as `rows` grows."""
    counts = []
    weight_left = sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        counts.append(math.ceil(rows * weight / weight_left - Fraction(1, 2)))
        rows -= counts[-1]
        weight_left -= weight
    return counts


def whole_rows(batch_size: int, weights: Sequence[float]) -> list[int]:
    """Weights that give every corpus the same rows at each step, for rows that carry state."""
    counts = _rows_so_far(batch_size, weights)
    if 0 in counts:
        raise ConfigError(
            f"Each row of this model reads one corpus, and corpus {counts.index(0) + 1} of"
            f" data.train gets none of the {batch_size}. Raise its weight, or train.batch_size."
        )
    return counts


def share_rows(rows: Rows, weights: Sequence[float]) -> dict[int, Rows]:
    """The rows of each corpus that has some among `rows`, as those of a batch of its own."""
    if len(weights) == 1:
        return {0: rows}
    before = _rows_so_far(rows.step * rows.batch_size, weights)
    after = _rows_so_far((rows.step + 1) * rows.batch_size, weights)
    sizes = np.subtract(after, before).tolist()
    total = sum(map(Fraction, weights))
    shares = {}
    for number, size in enumerate(sizes):
        first = sum(sizes[:number])
        within = range(max(rows.within.start - first, 0), min(rows.within.stop - first, size))
        if within:
            shares[number] = dataclasses.replace(
                rows,
                seed=(*rows.seed, number),
                batch_size=math.ceil(rows.batch_size * Fraction(weights[number]) / total),
                within=within,
                mixed_numbers=range(before[number], after[number]),
            )
    return shares
