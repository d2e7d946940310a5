"""From a vector for each token in each layer to the rows that the user asked for.

A token is a piece or a marker, or for ELMo a word. The tokens of a chunk of texts are numbered on
through the chunk, and a row of the result stands for a range of them. A runner is free to lay the
tokens out as it likes, so a range may lie in several parts. Each part is reduced where it was
computed, and the few rows that have several parts are completed on the host.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Int

from jaxemb.checkpoint.sentence_modules import Mode
from jaxemb.devices import sharding
from jaxemb.inference.device_pooling import (
    Outputs,
    Parts,
    Vectors,
    fold_layers,
    reduce_on_devices,
    reduce_on_host,
)
from jaxemb.inference.options import Combine

Ranges = Int[np.ndarray, "rows 2"]
Places = Int[np.ndarray, "3 tokens"]
"""For each token, the call that computes it, and its row and column in that call's outputs."""


class Calls(NamedTuple):
    """The work for a chunk of texts, tokenized and laid out, but not yet begun."""

    sizes: Int[np.ndarray, "texts"]
    """How many tokens each text has."""
    places: list[Places]
    """One for each share of a vector's columns. ELMo has two, since each direction runs apart."""
    dim: int
    run: Callable[[Sequence[int]], Iterator[Outputs]]
    """Sets the devices to work on some layers, and yields each call's outputs without waiting."""

    @property
    def starts(self) -> Int[np.ndarray, "texts"]:
        return np.cumsum(self.sizes) - self.sizes


def count_within(sizes: Int[np.ndarray, "groups"]) -> Int[np.ndarray, "members"]:
    """Each member's place in its group: for sizes 2 and 3, that is 0, 1, 0, 1, 2."""
    return np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)


class _Share(NamedTuple):
    """What one call gives to one block of the result's columns."""

    mode: Mode
    block: int
    parts: Parts
    targets: Int[np.ndarray, "parts"]
    is_whole: Bool[np.ndarray, "parts"]
    """Whether a part is the only one of its row."""


class Pooler:
    """Pools one chunk. An empty range gives zeros, and several modes are concatenated."""

    def __init__(
        self, calls: Calls, ranges: Ranges, modes: Sequence[Mode], combine: Combine | None = None
    ):
        self._calls, self._rows, self._modes, self._combine = calls, len(ranges), modes, combine
        self._shares: dict[int, list[_Share]] = {}
        blocks = [(mode, places) for mode in modes for places in calls.places]
        for block, (mode, places) in enumerate(blocks):
            for call, share in self._plan(ranges, mode, block, places):
                self._shares.setdefault(call, []).append(share)
        # A maximum must be complete before layers are added up. Sums can be taken in any order.
        shares = (share for shares in self._shares.values() for share in shares)
        must_wait = any(share.mode == "max" and not share.is_whole.all() for share in shares)
        self._fold = None if combine == "concat" or must_wait else combine

    @functools.cached_property
    def _positions(self) -> Int[np.ndarray, "tokens"]:
        """In each token's own text, from 1."""
        return count_within(self._calls.sizes) + 1

    def _plan(
        self, ranges: Ranges, mode: Mode, block: int, places: Places
    ) -> Iterator[tuple[int, _Share]]:
        first, end = ranges.T
        sizes = np.minimum(end - first, 1) if mode in ("first", "last") else end - first
        target = np.repeat(np.arange(len(sizes)), sizes)
        token = (end - sizes if mode == "last" else first)[target] + count_within(sizes)
        call, row, column = places[:, token]

        # A part ends where the next token is not beside it. Backward lanes run from right to left.
        begins = np.ones(len(token), bool)
        begins[1:] = np.diff([target, call, row]).any(axis=0) | (abs(np.diff(column)) != 1)
        at = np.flatnonzero(begins)
        lengths = np.diff(at, append=len(token))
        starts = np.minimum(column[at], column[at + lengths - 1])

        if mode == "weighted":
            divisors = np.bincount(target, self._positions[token], len(sizes))
        else:
            divisors = sizes ** {"mean": 1, "sqrt_length": 0.5}.get(mode, 0)
        target, call = target[at], call[at]
        parts = Parts(row[at], starts, lengths, divisors[target].astype(np.float32))
        is_whole = lengths == sizes[target]
        order = np.lexsort((parts.rows, call))
        for own in np.split(order, np.flatnonzero(np.diff(call[order])) + 1) if len(at) else ():
            own_parts = Parts(*(values[own] for values in parts))
            yield int(call[own[0]]), _Share(mode, block, own_parts, target[own], is_whole[own])

    def start(self, layers: Sequence[int], mesh: Mesh) -> Callable[[], Vectors]:
        """Set the devices to work. The function returned waits for the result."""
        reduce = reduce_on_host
        if sharding.platform(mesh) != "cpu":
            reduce = functools.partial(reduce_on_devices, mesh)
        waiting = []
        for call, outputs in enumerate(self._calls.run(layers)):
            for share in self._shares.get(call, ()):
                states = self._weighted(call, outputs) if share.mode == "weighted" else outputs
                waiting.append(
                    (share, reduce(states, share.parts, share.mode == "max", self._fold))
                )
        return functools.partial(self._finish, waiting, 1 if self._fold else len(layers))

    def _weighted(self, call: int, outputs: Outputs) -> Outputs:
        weights = np.zeros((*outputs[0].shape[:2], 1), np.float32)
        for calls, rows, columns in self._calls.places:
            own = calls == call
            weights[rows[own], columns[own], 0] = self._positions[own]
        return [jax.device_put(weights, states.sharding) * states for states in outputs]

    def _finish(self, waiting: list[tuple[_Share, Callable[[], Vectors]]], depth: int) -> Vectors:
        dim, shares = self._calls.dim, len(self._calls.places)
        result = np.zeros((depth, self._rows, len(self._modes) * shares, dim // shares), np.float32)
        begun = set()
        while waiting:  # each call's outputs are freed as the result fills
            (mode, block, _, targets, is_whole), fetch = waiting.pop()
            vectors, columns = fetch(), result[:, :, block]
            if is_whole.all():
                columns[:, targets] = vectors
                continue
            columns[:, targets[is_whole]] = vectors[:, is_whole]
            merge = np.maximum if mode == "max" else np.add
            for part in np.flatnonzero(~is_whole):
                row, vector = int(targets[part]), vectors[:, part]
                columns[:, row] = (
                    merge(columns[:, row], vector) if (row, block) in begun else vector
                )
                begun.add((row, block))
        vectors = result.reshape(depth, self._rows, len(self._modes) * dim)
        return vectors if self._fold else fold_layers(vectors, self._combine)
