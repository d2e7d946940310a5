"""A language model's probabilities at chosen places of many segments, computed in packed rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.cluster import sharding
from jaxemb.inference.model import Model
from jaxemb.inference.packer import Segment
from jaxemb.inference.pooling import Pooler
from jaxemb.models.base import Params

States = Float[np.ndarray, "places dim"]

_FEW, _MANY = 32, 512  # places that the output layer takes at once


def states_at(model: Model, segments: Sequence[Segment]) -> States:
    """The top layer at each segment's kept tokens, in order."""
    calls = model._runner.packer.lay_out([segments])
    each_token = np.arange(calls.sizes.sum())[:, None] + np.arange(2)
    return Pooler(calls, each_token, ["first"]).start([model.num_layers - 1], model._mesh)()[0]


@functools.partial(sharding.jit, static_argnums=0)
def _logits(head: nn.Module, params: Params, states: Array, *table: Array) -> tuple[Array, Array]:
    logits = jnp.asarray(head.apply({"params": params}, states, *table))
    return logits, nn.logsumexp(logits, axis=-1)


@sharding.jit
def _pick(logits: Array, totals: Array, rows: Array, targets: Array) -> Array:
    return logits[rows, targets] - totals[rows]


class OutputLayer(NamedTuple):
    """From states to a score for each entry of the vocabulary, and the log of their total."""

    scores: Callable[[States], tuple[Array, Array]]

    @classmethod
    def of(cls, head: nn.Module, params: Params, *table: Array) -> "OutputLayer":
        weights, *shared = jax.device_put([params, *table])
        return cls(lambda states: _logits(head, weights, states, *shared))

    def _blocks(self, states: States) -> Iterator[tuple[range, Array, Array]]:
        """In one of two shapes, so that little is compiled."""
        start = 0
        while start < len(states):
            size = _MANY if len(states) - start > 8 * _FEW else _FEW
            block = states[start : start + size]
            padded = np.pad(block, ((0, size - len(block)), (0, 0)))
            yield range(start, start + len(block)), *self.scores(padded)
            start += size

    def probabilities(self, states: States) -> Iterator[Float[np.ndarray, "vocabulary"]]:
        for places, logits, totals in self._blocks(states):
            yield from np.exp(np.asarray(logits) - np.asarray(totals)[:, None])[: len(places)]

    def bits(
        self, states: States, rows: Int[np.ndarray, "guesses"], targets: Int[np.ndarray, "guesses"]
    ) -> Float[np.ndarray, "guesses"]:
        """The surprisal of each target at its row of the states. Several may share a row."""
        bits, order = np.zeros(len(rows)), np.argsort(rows, kind="stable")
        in_order = rows[order]
        for places, logits, totals in self._blocks(states):
            own = order[slice(*np.searchsorted(in_order, [places.start, places.stop]))]
            for start in range(0, len(own), 2 * _MANY):
                some = own[start : start + 2 * _MANY]
                padded = np.resize(some, 2 * _MANY)
                logs = _pick(logits, totals, rows[padded] - places.start, targets[padded])
                bits[some] = -np.asarray(logs)[: len(some)] / np.log(2)
        return bits
