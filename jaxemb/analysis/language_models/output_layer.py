"""A language model's probabilities at chosen positions of many segments, in packed rows."""

from collections.abc import Callable, Iterator, Sequence

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.batching.special_tokens import Segment
from jaxemb.devices import sharding
from jaxemb.inference.model import Model
from jaxemb.inference.pooling import pool
from jaxemb.layers.basic import Numbers
from jaxemb.models.heads.pretraining_heads import tied_logits
from jaxemb.text.alignment import single_tokens

States = Float[np.ndarray, "positions dim"]

_SMALL_BLOCK, _LARGE_BLOCK = 32, 1024  # The output layer takes so many positions at once.
_SLICE_ROWS = 2048  # The logits for so many rows of the table stay in a CPU's cache.


def states_at(model: Model, segments: Sequence[Segment]) -> States:
    """The top layer at each segment's kept tokens, in order."""
    activations = model.runner.run_packed([segments], [model.num_layers - 1])
    each_token = single_tokens(activations.sizes[0])
    return pool(activations, [each_token], ["first"])[0]


@sharding.jit
def _log_normalizer(features: Array, table: Array, bias: Array) -> Array:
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
        self._transform = transform
        self._table = np.asarray(table)
        self._bias = np.zeros(len(table), np.float32) if bias is None else np.asarray(bias)
        slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(table), _SLICE_ROWS)]
        self._slices = jax.device_put([(self._table[rows], self._bias[rows]) for rows in slices])

    def _features_and_normalizers(self, states: States) -> tuple[np.ndarray, np.ndarray]:
        """The states go through in blocks of just two sizes, so that little is compiled."""
        features = np.empty((len(states), self._table.shape[1]), np.float32)
        normalizers = np.empty(len(states))
        start = 0
        while start < len(states):
            size = _LARGE_BLOCK if len(states) - start > 8 * _SMALL_BLOCK else _SMALL_BLOCK
            here = slice(start, start + size)
            count = len(states[here])
            block = self._transform(np.pad(states[here], ((0, size - count), (0, 0))))
            by_slice = jax.device_get([_log_normalizer(block, *each) for each in self._slices])
            normalizers[here] = np.logaddexp.reduce(by_slice, axis=0, dtype=np.float64)[:count]
            features[here] = np.asarray(block)[:count]
            start += size
        return features, normalizers

    def probabilities(self, states: States) -> Iterator[Float[np.ndarray, "vocabulary"]]:
        features, normalizers = self._features_and_normalizers(states)
        for start in range(0, len(states), _SMALL_BLOCK):
            here = slice(start, start + _SMALL_BLOCK)
            yield from np.exp(features[here] @ self._table.T + self._bias - normalizers[here, None])

    def bits(
        self, states: States, rows: Int[np.ndarray, "targets"], targets: Int[np.ndarray, "targets"]
    ) -> Float[np.ndarray, "targets"]:
        """The surprisal of each target at its row of the states. Several may share a row."""
        features, normalizers = self._features_and_normalizers(states)
        logits = np.einsum("gw,gw->g", features[rows], self._table[targets], dtype=np.float64)
        return (normalizers[rows] - logits - self._bias[targets]) / np.log(2)
