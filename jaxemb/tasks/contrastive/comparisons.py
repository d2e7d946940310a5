"""The losses that compare a batch's vectors. Each device scores its own share of the targets."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.basic import unit_vectors
from jaxemb.layers.dense import einsum
from jaxemb.training.loss import Score, cross_entropy

Vectors = Float[Array, "texts dim"]


class Targets(NamedTuple):
    """Pairs of a batch's texts, by their numbers. Padding has a weight of 0."""

    first: Int[np.ndarray, " pairs"]
    second: Int[np.ndarray, " pairs"]
    weights: Float[np.ndarray, " pairs"]
    labels: Bool[np.ndarray, "pairs ..."]
    """For `ranking_loss`, which texts are negatives. For `margin_loss`, whether the two match."""


def ranking_loss(
    vectors: Vectors, targets: Targets, temperature: float, matryoshka: Sequence[int]
) -> Score:
    """InfoNCE: each first text picks its second from among its negatives, by their cosines.

    With Matryoshka, the loss is summed over the whole vectors and these beginnings of them.
    """
    count, dim = vectors.shape
    is_candidate = targets.labels | (jnp.arange(count) == targets.second[:, None])
    losses = jnp.zeros(len(targets.first))
    for size in sorted({*matryoshka, dim}):
        units = unit_vectors(vectors[:, :size])
        logits = einsum("qd,td->qt", units[targets.first], units) / temperature
        losses += cross_entropy(jnp.where(is_candidate, logits, -1e30), targets.second)
    return Score.of(losses, targets.weights)


def margin_loss(vectors: Vectors, targets: Targets, margin: float) -> Score:
    """Hadsell et al. 2006: a pair that matches is pulled together, and any other pushed apart."""
    units = unit_vectors(vectors)
    distances = 1 - (units[targets.first] * units[targets.second]).sum(axis=-1)
    errors = jnp.where(targets.labels, distances, jnp.maximum(margin - distances, 0))
    return Score.of(errors**2 / 2, targets.weights)
