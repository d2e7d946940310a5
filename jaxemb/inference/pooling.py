"""Pooling the vectors of tokens into one for each word, span or text.

A row of the result stands for a range of one text's tokens. Those may lie in several windows, and
so in several batches. Each run of adjacent tokens is reduced where it was computed, and the few
rows that have several runs are completed afterwards.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxemb.batching.packing import concatenated_ranges
from jaxemb.checkpoint.sentence_modules import Mode
from jaxemb.inference.options import Combine

Ranges = Int[np.ndarray, "rows 2"]
"""For each row of a result, its first token and one past its last."""
Locations = Int[np.ndarray, "3 tokens"]
"""For each token, the batch that computes it, and its row and column in that batch."""
Outputs = Sequence[Any]
"""Of one batch: for each layer that was asked for, a JAX array of shape (rows, length, width)."""
Vectors = Float[np.ndarray, "layers rows dim"]
AnyArray = TypeVar("AnyArray", bound=Any)

# Programs that span several devices must reach each in the same order, whichever thread asks.
_DISPATCHING = threading.Lock()


class Runs(NamedTuple):
    """Runs of adjacent tokens in one batch, ordered by row. They overlap if words share a piece."""

    rows: Int[np.ndarray, "runs"]
    starts: Int[np.ndarray, "runs"]
    lengths: Int[np.ndarray, "runs"]
    divisors: Float[np.ndarray, "runs"]


class Reduction(Protocol):
    def result(self) -> Vectors:
        """Each run's maximum, or its sum over its divisor. This waits for the devices."""


class Activations(NamedTuple):
    """A model's outputs for a chunk of texts, and where each text's tokens lie in them."""

    outputs: Iterator[Outputs]
    """Taking the next one sets the devices to work on that batch, and does not wait."""
    num_layers: int
    dim: int
    sizes: Int[np.ndarray, "texts"]
    """How many tokens each text has."""
    locations: list[Locations]
    """One for each block of a vector's columns. ELMo has two, since each direction runs apart."""
    reduce: Callable[[Outputs, Runs, bool, Combine | None], Reduction]
    """`HostReduction` or `DeviceReduction`."""


class _Work(NamedTuple):
    """What one batch gives to one block of the result's columns."""

    mode: Mode
    block: int
    runs: Runs
    result_rows: Int[np.ndarray, "runs"]
    is_whole: Bool[np.ndarray, "runs"]
    """Whether a run is the only one of its row."""


def pool(
    activations: Activations,
    ranges: Sequence[Ranges],
    modes: Sequence[Mode],
    combine: Combine | None = None,
) -> Vectors:
    """A vector for each of each text's ranges. An empty range gives zeros.

    Several modes are concatenated.
    """
    text_starts = np.cumsum(activations.sizes) - activations.sizes
    all_ranges = np.concatenate(ranges) + np.repeat(text_starts, list(map(len, ranges)))[:, None]
    blocks = list(itertools.product(modes, activations.locations))
    work_by_batch = defaultdict(list)
    for block, (mode, locations) in enumerate(blocks):
        for batch, work in _plan(all_ranges, mode, block, locations, activations.sizes):
            work_by_batch[batch].append(work)

    # A maximum must be complete before layers are added up. Sums can be taken in any order.
    all_work = (work for own in work_by_batch.values() for work in own)
    has_split_maximum = any(work.mode == "max" and not work.is_whole.all() for work in all_work)
    early_combine = None if combine == "concat" or has_split_maximum else combine

    pending = []
    with _DISPATCHING:
        for batch, outputs in enumerate(activations.outputs):
            for work in work_by_batch[batch]:
                states = outputs
                if work.mode == "weighted":
                    states = _weighted_by_position(outputs, batch, activations)
                reduction = activations.reduce(states, work.runs, work.mode == "max", early_combine)
                pending.append((work, reduction))

    depth = 1 if early_combine else activations.num_layers
    shape = depth, len(all_ranges), len(blocks), activations.dim // len(activations.locations)
    vectors = _collect(pending, shape).reshape(depth, len(all_ranges), len(modes) * activations.dim)
    return vectors if early_combine else combine_layers(vectors, combine)


def combine_layers(vectors: AnyArray, combine: Combine | None) -> AnyArray:
    """The first axis is that of the layers. If they are combined, its size becomes 1."""
    if combine == "concat":
        layers, rows, dim = vectors.shape
        return vectors.swapaxes(0, 1).reshape(1, rows, layers * dim)
    if combine == "mean":
        return vectors.mean(axis=0, keepdims=True)
    if combine == "sum":
        return vectors.sum(axis=0, keepdims=True)
    return vectors


class HostReduction(NamedTuple):
    """On a CPU, NumPy reads the outputs in place, and nothing more is compiled."""

    outputs: Outputs
    runs: Runs
    is_max: bool
    combine: Combine | None

    def result(self) -> Vectors:
        runs = self.runs
        states = np.stack(self.outputs, dtype=np.float32)
        vectors = states[:, runs.rows, runs.starts]
        reduce = np.maximum.reduce if self.is_max else np.add.reduce
        # Most words are one piece, and are already done.
        unfinished = np.flatnonzero((runs.lengths > 1) | (runs.divisors != 1))
        fields = [values[unfinished].tolist() for values in runs]
        for index, row, start, length, divisor in zip(unfinished.tolist(), *fields, strict=True):
            vector = reduce(states[:, row, start : start + length], axis=1, out=vectors[:, index])
            vector /= divisor
        return combine_layers(vectors, self.combine)


def _plan(
    ranges: Ranges, mode: Mode, block: int, locations: Locations, text_sizes: np.ndarray
) -> Iterator[tuple[int, _Work]]:
    """Each batch that has some of the ranges' tokens, and its work for one block."""
    firsts, ends = ranges.T
    sizes = ends - firsts
    if not sizes.any():
        return
    if mode in ("first", "last"):
        sizes = np.minimum(sizes, 1)
    if mode == "last":
        firsts = ends - sizes
    result_row = np.repeat(np.arange(len(sizes)), sizes)
    token = concatenated_ranges(firsts, sizes)
    batch, row, column = locations[:, token]

    # A run ends where the next token is not beside it. ELMo's backward rows go from right to left.
    begins_run = np.ones(len(token), bool)
    begins_run[1:] = np.diff([result_row, batch, row]).any(axis=0) | (abs(np.diff(column)) != 1)
    first = np.flatnonzero(begins_run)
    lengths = np.diff(first, append=len(token))
    starts = np.minimum(column[first], column[first + lengths - 1])

    if mode == "weighted":
        weights = concatenated_ranges(1, text_sizes)
        divisors = np.bincount(result_row, weights[token], len(sizes))
    else:
        divisors = sizes ** {"mean": 1, "sqrt_length": 0.5}.get(mode, 0)
    result_rows = result_row[first]
    runs = Runs(row[first], starts, lengths, divisors[result_rows].astype(np.float32))
    is_whole = lengths == sizes[result_rows]

    batches = batch[first]
    order = np.lexsort((runs.rows, batches))
    for own in np.split(order, np.flatnonzero(np.diff(batches[order])) + 1):
        own_runs = Runs(*(values[own] for values in runs))
        yield int(batches[own[0]]), _Work(mode, block, own_runs, result_rows[own], is_whole[own])


def _weighted_by_position(outputs: Outputs, batch: int, activations: Activations) -> Outputs:
    """Each token's vector times its position in its text, from 1."""
    positions = concatenated_ranges(1, activations.sizes)
    weights = np.zeros((*outputs[0].shape[:2], 1), np.float32)
    for batches, rows, columns in activations.locations:
        is_here = batches == batch
        weights[rows[is_here], columns[is_here], 0] = positions[is_here]
    return [states * weights for states in outputs]


def _collect(
    pending: list[tuple[_Work, Reduction]], shape: tuple[int, ...]
) -> Float[np.ndarray, "layers rows blocks width"]:
    """Empties `pending`, so that each batch's outputs are freed as the result fills."""
    result = np.zeros(shape, np.float32)
    begun = set()
    while pending:
        work, reduction = pending.pop()
        vectors = reduction.result()
        columns = result[:, :, work.block]
        if work.is_whole.all():
            columns[:, work.result_rows] = vectors
            continue
        columns[:, work.result_rows[work.is_whole]] = vectors[:, work.is_whole]
        merge = np.maximum if work.mode == "max" else np.add
        for index in np.flatnonzero(~work.is_whole):
            row = int(work.result_rows[index])
            if (row, work.block) in begun:
                columns[:, row] = merge(columns[:, row], vectors[:, index])
            else:
                columns[:, row] = vectors[:, index]
                begun.add((row, work.block))
    return result
