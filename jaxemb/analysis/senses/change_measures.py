"""How far a word's uses differ between two corpora, and how far they would by chance."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import rel_entr

MEASURES = ("jsd", "prt", "apd")
_PERMUTATIONS = 999
_AT_ONCE = 111


class Sample(NamedTuple):
    """The uses in one corpus."""

    lines: Int[np.ndarray, " uses"]
    senses: Float[np.ndarray, "uses senses"]
    """One-hot."""
    vectors: Float[np.ndarray, "uses dim"]
    """Of unit length."""


def measure_change(first: Sample, second: Sample) -> list[dict[str, Any]]:
    """A row for each measure, with a permutation test.

    The test shuffles whole lines between the two corpora, not single uses. The uses in one review
    or paragraph are alike, so separating them would make chance look smaller than it is.
    """
    sides = _sums_by_line(first), _sums_by_line(second)
    lines = np.concatenate(sides)
    in_first = np.arange(len(lines)) < len(sides[0])
    senses = first.senses.shape[1]

    random = np.random.default_rng(0)
    values = _measures(in_first[None], lines, senses)[0]
    splits = np.tile(in_first, (_AT_ONCE, 1))
    shuffles = (random.permuted(splits, axis=1) for _ in range(_PERMUTATIONS // _AT_ONCE))
    by_chance = np.concatenate([_measures(shuffled, lines, senses) for shuffled in shuffles])
    as_large = (by_chance >= values - 1e-12).sum(axis=0)  # A tie may differ by rounding.
    columns = values, by_chance.mean(axis=0), (1 + as_large) / (1 + _PERMUTATIONS)
    return [
        {"measure": name, "value": float(value), "noise": float(noise), "p": float(p)}
        for name, value, noise, p in zip(MEASURES, *columns, strict=True)
    ]


def _sums_by_line(sample: Sample) -> Float[np.ndarray, "lines senses+dim"]:
    """Every measure needs only each sense's count, and the sum of the vectors."""
    lines, numbers = np.unique(sample.lines, return_inverse=True)
    uses = np.hstack([sample.senses, sample.vectors], dtype=np.float64)
    sums = np.zeros((len(lines), uses.shape[1]))
    np.add.at(sums, numbers, uses)
    return sums


def _measures(
    in_first: Bool[np.ndarray, "splits lines"], lines: np.ndarray, senses: int
) -> Float[np.ndarray, "splits measures"]:
    sums = np.stack([in_first @ lines, ~in_first @ lines])
    means = sums / sums[..., :senses].sum(axis=-1, keepdims=True)
    shares, prototypes = means[..., :senses], means[..., senses:]
    jsd = rel_entr(shares, shares.mean(axis=0)).sum(axis=-1).mean(axis=0) / np.log(2)
    # The dot product of two means of unit vectors is the mean cosine of all the pairs.
    mean_cosine = prototypes.prod(axis=0).sum(axis=-1)
    prt = 1 - mean_cosine / np.linalg.norm(prototypes, axis=-1).prod(axis=0)
    return np.stack([jsd, prt, 1 - mean_cosine], axis=1).clip(min=0)
