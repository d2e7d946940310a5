"""A language model's probabilities at chosen places of many segments, computed in packed rows."""

from collections.abc import Callable, Iterator, Sequence

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.batching.preprocessor import single_tokens
from jaxemb.batching.special_tokens import Segment
from jaxemb.devices import sharding
from jaxemb.inference.model import Model
from jaxemb.inference.pooling import pool
from jaxemb.layers.basic import Numbers
from jaxemb.models.heads.pretraining_heads import tied_logits

States = Float[np.ndarray, "places dim"]

_FEW, _MANY = 32, 1024  # places that the output layer takes at once
_ENTRIES = 2048  # of the vocabulary at once, so that their scores stay in a CPU's cache


def states_at(model: Model, segments: Sequence[Segment]) -> States:
    """The top layer at each segment's kept tokens, in order."""
    activations = model.runner.run_packed([segments], [model.num_layers - 1])
    each_token = single_tokens(activations.sizes[0])
    return pool(activations, [each_token], ["first"])[0]


@sharding.jit
def _log_total(features: Array, table: Array, bias: Array) -> Array:
    return nn.logsumexp(tied_logits(features, table, np.float32) + bias, axis=-1)


class OutputLayer:
    """A softmax over a table's rows. Only its denominator needs the whole table, and the device."""

    def __init__(
        self,
        table: Numbers,
        bias: Numbers | None = None,
        transform: Callable[[States], Array] = jax.device_put,
    ):
        """`transform` makes the features that the rows are multiplied by."""
        self._table, self._transform = np.asarray(table), transform
        self._bias = np.zeros(len(table), np.float32) if bias is None else np.asarray(bias)
        parts = [slice(start, start + _ENTRIES) for start in range(0, len(table), _ENTRIES)]
        self._parts = jax.device_put([(self._table[part], self._bias[part]) for part in parts])

    def _features_and_totals(self, states: States) -> tuple[np.ndarray, np.ndarray]:
        """In blocks of two sizes, so that little is compiled."""
        features = np.empty((len(states), self._table.shape[1]), np.float32)
        totals, start = np.empty(len(states)), 0
        while start < len(states):
            size = _MANY if len(states) - start > 8 * _FEW else _FEW
            here, count = slice(start, start + size), min(size, len(states) - start)
            block = self._transform(np.pad(states[here], ((0, size - count), (0, 0))))
            by_part = jax.device_get([_log_total(block, *part) for part in self._parts])
            totals[here] = np.logaddexp.reduce(by_part, axis=0, dtype=np.float64)[:count]
            features[here], start = np.asarray(block)[:count], start + size
        return features, totals

    def probabilities(self, states: States) -> Iterator[Float[np.ndarray, "vocabulary"]]:
        features, totals = self._features_and_totals(states)
        for start in range(0, len(states), _FEW):
            here = slice(start, start + _FEW)
            yield from np.exp(features[here] @ self._table.T + self._bias - totals[here, None])

    def bits(
        self, states: States, rows: Int[np.ndarray, "guesses"], targets: Int[np.ndarray, "guesses"]
    ) -> Float[np.ndarray, "guesses"]:
        """The surprisal of each target at its row of the states. Several may share a row."""
        features, totals = self._features_and_totals(states)
        logits = np.einsum("gw,gw->g", features[rows], self._table[targets], dtype=np.float64)
        return (totals[rows] - logits - self._bias[targets]) / np.log(2)
