"""A language model's probabilities at chosen positions of many segments, in packed rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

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


class Predictions(NamedTuple):
    """What an output layer says of some targets, in bits."""

    bits: Float[np.ndarray, "targets"]
    entropy: Float[np.ndarray, "targets"]
    """Of the whole prediction, whatever the target is."""
    subset_bits: Float[np.ndarray, "targets"]
    """The surprisal of the event that the next token is any of the layer's subset."""

    @classmethod
    def joined(cls, parts: Iterable["Predictions"]) -> "Predictions":
        return cls(*np.hstack([np.empty((len(cls._fields), 0)), *parts]))

    def at(self, targets: slice) -> "Predictions":
        return Predictions(*(column[targets] for column in self))

    def split(self, counts: Sequence[int]) -> list["Predictions"]:
        bounds = itertools.pairwise([0, *itertools.accumulate(counts)])
        return [self.at(slice(start, end)) for start, end in bounds]

    def padded_to(self, count: int) -> "Predictions":
        """With NaN for targets before its own."""
        padding = np.full(count - len(self.bits), np.nan)
        return Predictions(*(np.concatenate([padding, column]) for column in self))


@functools.partial(sharding.jit, static_argnums=0)
def _slice_sums(
    in_detail: bool, features: Array, table: Array, bias: Array, in_subset: Array
) -> Float[Array, "3 positions"]:
    """Over some rows of the table: the log normalizer, the mean logit, and the subset's share."""
    logits = tied_logits(features, table, np.float32) + bias
    normalizer = nn.logsumexp(logits, axis=-1)
    if not in_detail:
        return jnp.stack([normalizer, *jnp.full((2, len(features)), jnp.nan)])
    weights = jnp.exp(logits - normalizer[:, None])
    return jnp.stack([normalizer, (weights * logits).sum(-1), (weights * in_subset).sum(-1)])


class OutputLayer:
    """A softmax over a table's rows. Only its sums need the whole table, and the device."""

    def __init__(
        self,
        table: Numbers,
        bias: Numbers | None = None,
        transform: Callable[[States], Array] = jax.device_put,
        subset: Bool[np.ndarray, "rows"] | None = None,
    ):
        """`transform` makes the features that the rows are multiplied by."""
        self._transform = transform
        self._table = np.asarray(table)
        self._bias = np.zeros(len(table)) if bias is None else np.asarray(bias)
        self._bias = self._bias.astype(np.float32)
        in_subset = np.zeros(len(table), bool)  # A table may have more rows than there are pieces.
        if subset is not None:
            in_subset[: len(subset)] = subset
        slices = [slice(start, start + _SLICE_ROWS) for start in range(0, len(table), _SLICE_ROWS)]
        parts = [(self._table[rows], self._bias[rows], in_subset[rows]) for rows in slices]
        self._slices = jax.device_put(parts)

    def _features_and_sums(
        self, states: States, in_detail: bool
    ) -> tuple[np.ndarray, Float[np.ndarray, "3 positions"]]:
        """The states go through in blocks of just two sizes, so that little is compiled."""
        features = np.empty((len(states), self._table.shape[1]), np.float32)
        sums = np.empty((3, len(states)))
        start = 0
        while start < len(states):
            size = _LARGE_BLOCK if len(states) - start > 8 * _SMALL_BLOCK else _SMALL_BLOCK
            here = slice(start, start + size)
            count = len(states[here])
            block = self._transform(np.pad(states[here], ((0, size - count), (0, 0))))
            by_slice = [_slice_sums(in_detail, block, *each) for each in self._slices]
            sums[:, here] = _over_all_slices(np.array(jax.device_get(by_slice), float))[:, :count]
            features[here] = np.asarray(block)[:count]
            start += size
        return features, sums

    def probabilities(self, states: States) -> Iterator[Float[np.ndarray, "vocabulary"]]:
        features, (normalizers, *_) = self._features_and_sums(states, in_detail=False)
        table = self._table.astype(np.float32, copy=False)
        for start in range(0, len(states), _SMALL_BLOCK):
            here = slice(start, start + _SMALL_BLOCK)
            yield from np.exp(features[here] @ table.T + self._bias - normalizers[here, None])

    def predict(
        self,
        states: States,
        rows: Int[np.ndarray, "targets"],
        targets: Int[np.ndarray, "targets"],
        in_detail: bool = False,
    ) -> Predictions:
        """Each target at its row of the states, which several may share.

        Unless `in_detail`, only `bits` is found, and the rest is NaN.
        """
        features, sums = self._features_and_sums(states, in_detail)
        normalizers, mean_logits, subset_shares = sums[:, rows]
        outputs = self._table[targets].astype(np.float32, copy=False)
        logits = np.einsum("gw,gw->g", features[rows], outputs, dtype=float) + self._bias[targets]
        with np.errstate(divide="ignore"):  # The subset may be empty.
            nats = normalizers - logits, normalizers - mean_logits, -np.log(subset_shares)
        return Predictions(*np.divide(nats, np.log(2)))


def _over_all_slices(
    by_slice: Float[np.ndarray, "slices 3 positions"],
) -> Float[np.ndarray, "3 positions"]:
    normalizer = np.logaddexp.reduce(by_slice[:, 0])
    slice_probabilities = np.exp(by_slice[:, :1] - normalizer)
    return np.vstack([normalizer, (slice_probabilities * by_slice[:, 1:]).sum(axis=0)])
