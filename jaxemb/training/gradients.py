"""The gradient of a loss, for a batch taken whole or in parts."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jaxtyping import Array, PyTree

from jaxemb.models.architecture import Params
from jaxemb.training.loss import Batch, Carry, Keys, Outcome, Score

Forward = Callable[[Params, Carry, Batch, Keys], Outcome]


class Found(NamedTuple):
    loss: Array
    terms: dict[str, Array]
    """The mean of each term of the loss, before its weight."""
    carry: Carry


class Differentiated(NamedTuple):
    forward: Forward
    weights: Mapping[str, float]
    of_sums: bool = False
    """Whether to differentiate each term's sum. What is reported is still its mean."""

    def loss(
        self,
        params: Params,
        carry: Carry,
        batch: Batch,
        keys: Keys,
        whole: Mapping[str, Score] | None = None,
    ) -> tuple[Array, Found]:
        """For a part of a batch, `whole` has the scores whose weights its sums are divided by."""
        outcome = self.forward(params, carry, batch, keys)
        means = {
            name: score.total / jnp.maximum((whole or outcome.losses)[name].weight, 1)
            for name, score in outcome.losses.items()
        }
        totals = {name: score.total for name, score in outcome.losses.items()}
        found = Found(self._weighted(means), means, outcome.carry)
        return self._weighted(totals) if self.of_sums else found.loss, found

    def _weighted(self, terms: Mapping[str, Array]) -> Array:
        return jnp.asarray(sum(weight * terms[name] for name, weight in self.weights.items()))

    def gradient(
        self,
        params: Params,
        carry: Carry,
        batch: Batch,
        keys: Keys,
        parts: int,
        shardings: PyTree[NamedSharding],
    ) -> tuple[Params, Found]:
        gradient_of = jax.grad(self.loss, has_aux=True)
        if parts == 1:
            return gradient_of(params, carry, batch, keys)

        # This gives each loss's denominator. That needs only the batch, so the model is not run.
        whole = self.forward(params, carry, batch, keys).losses

        def add_part(total: Params, part: tuple[Carry, Batch, Array]) -> tuple[Params, Found]:
            *inputs, key = part
            gradients, found = gradient_of(params, *inputs, keys._replace(dropout=key), whole)
            total = jax.tree.map(jnp.add, total, gradients)
            return jax.lax.with_sharding_constraint(total, shardings), found

        # A part takes every n-th row, so that each device gives a share of the rows it has.
        carries, batches = jax.tree.map(
            lambda rows: rows.reshape(-1, parts, *rows.shape[1:]).swapaxes(0, 1), (carry, batch)
        )
        by_part = carries, batches, jax.random.split(keys.dropout, parts)
        gradients, found = jax.lax.scan(add_part, jax.tree.map(jnp.zeros_like, params), by_part)
        carry = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), found.carry)
        return gradients, Found(found.loss.sum(), jax.tree.map(jnp.sum, found.terms), carry)
