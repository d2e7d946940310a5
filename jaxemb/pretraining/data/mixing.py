"""Sharing the rows of each batch among several corpora, by their weights."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxemb.errors import ConfigError
from jaxemb.pretraining.data.sampling import Rows


def deal(rows: int, weights: Sequence[float]) -> list[int]:
    """How many of a run's first `rows` each corpus gets. No count falls as `rows` grows."""
    counts, left = [], sum(map(Fraction, weights))
    for weight in map(Fraction, weights):
        counts.append(math.ceil(rows * weight / left - Fraction(1, 2)))
        rows, left = rows - counts[-1], left - weight
    return counts


def whole_rows(batch_size: int, weights: Sequence[float]) -> list[int]:
    """Weights that give every corpus the same rows at each step, for rows that carry state."""
    counts = deal(batch_size, weights)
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
    before, after = (deal(step * rows.batch_size, weights) for step in (rows.step, rows.step + 1))
    sizes, total = np.subtract(after, before).tolist(), sum(map(Fraction, weights))
    shares = {}
    for number, size in enumerate(sizes):
        first = sum(sizes[:number])
        if within := range(max(rows.within.start - first, 0), min(rows.within.stop - first, size)):
            shares[number] = dataclasses.replace(
                rows,
                seed=(*rows.seed, number),
                batch_size=math.ceil(rows.batch_size * Fraction(weights[number]) / total),
                within=within,
                dealt=range(before[number], after[number]),
            )
    return shares
