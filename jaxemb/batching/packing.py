"""Packing segments of any lengths into rows of a few fixed shapes, with little padding."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from jaxemb.batching.special_tokens import Segment

T = TypeVar("T")

TOKENS_PER_DEVICE = 16_384
"""In a full batch on an accelerator."""
_FULL_ENOUGH = 0.97
_COST_OF_AN_ITEM = 8  # Even a blank line has one.


class Slot(NamedTuple):
    """Where one segment goes in a batch."""

    segment: int
    row: int
    start: int


class Shape(NamedTuple):
    rows: int
    length: int
    cost: float = 0
    """Of one batch of this shape, in any unit."""


class PackedRows(NamedTuple):
    """A batch as a model takes it."""

    tokens: Int[np.ndarray, "rows length ..."]
    segment_ids: Int[np.ndarray, "rows length"]
    """1, 2, 3... for the segments of a row, and 0 for padding. `attention_mask` compares them."""
    type_ids: Int[np.ndarray, "rows length"]


def pack(lengths: Sequence[int], row_length: int) -> list[Slot]:
    """A slot for each segment, in as few rows as will do."""
    slots, _ = _pack(_by_length(lengths), Shape(len(lengths), row_length))
    return slots


def plan_batches(
    lengths: Sequence[int], shapes: Sequence[Shape]
) -> Iterator[tuple[Shape, list[Slot]]]:
    """Batches, longest segments first, each in the shape that does most work for its cost."""
    waiting = _by_length(lengths)
    cheapest_first = sorted(shapes, key=lambda shape: shape.cost / (shape.rows * shape.length))
    while waiting:
        longest, _ = waiting[-1]
        attempts = []
        for shape in cheapest_first:
            if shape.length < longest:
                continue
            slots, left = _pack(waiting, shape)
            num_tokens = sum(lengths[slot.segment] for slot in slots)
            attempts.append((num_tokens / shape.cost, shape, slots, left))
            if num_tokens >= _FULL_ENOUGH * shape.rows * shape.length:
                break
        _, shape, slots, waiting = max(attempts, key=lambda attempt: attempt[0])
        yield shape, slots


_Waiting = list[tuple[int, int]]
"""The length and the index of each segment, in order of length."""


def _by_length(lengths: Sequence[int]) -> _Waiting:
    return sorted((length, index) for index, length in enumerate(lengths))


def _pack(waiting: _Waiting, shape: Shape) -> tuple[list[Slot], _Waiting]:
    """Give each row the longest segment that still fits, until none does. The rest wait on."""
    slots = []
    left = list(waiting)
    for row in range(shape.rows):
        start = 0
        while left and left[0][0] <= shape.length - start:
            longest_that_fits = bisect.bisect_left(left, (shape.length - start + 1,)) - 1
            length, index = left.pop(longest_that_fits)
            slots.append(Slot(index, row, start))
            start += length
    return slots, left


def fill_rows(
    segments: Sequence[Segment], slots: Sequence[Slot], shape: Shape, padding: int = 0
) -> PackedRows:
    """Copy each segment into its slot. The slots are in the order of their rows."""
    indices, rows, starts = np.array(slots, int).reshape(-1, 3).T
    placed = [segments[index] for index in indices.tolist()]
    no_tokens = segments[0].tokens[:0] if segments else np.empty(0, np.int32)
    tokens = np.concatenate([no_tokens, *(segment.tokens for segment in placed)])
    type_ids = np.concatenate([np.empty(0, np.int32), *(segment.type_ids for segment in placed)])
    lengths = np.array([len(segment.tokens) for segment in placed], int)
    return pack_rows(tokens, type_ids, lengths, rows, starts, shape, padding)


def pack_rows(
    tokens: Int[np.ndarray, "tokens ..."],
    type_ids: Int[np.ndarray, "tokens"],
    lengths: Int[np.ndarray, "segments"],
    rows: Int[np.ndarray, "segments"],
    starts: Int[np.ndarray, "segments"],
    shape: Shape,
    padding: int = 0,
) -> PackedRows:
    """The one place where rows are packed. The segments come end to end, in the rows' order."""
    destinations = concatenated_ranges(rows * shape.length + starts, lengths)
    segment_numbers = concatenated_ranges(1, np.bincount(rows))
    segment_ids = np.repeat(segment_numbers.astype(np.int32), lengths)

    def padded(values: np.ndarray, padding: int = 0) -> np.ndarray:
        flat = np.full((shape.rows * shape.length, *values.shape[1:]), padding, np.int32)
        flat[destinations] = values
        return flat.reshape(shape.rows, shape.length, *values.shape[1:])

    return PackedRows(padded(tokens, padding), padded(segment_ids), padded(type_ids))


def in_chunks(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """As many items at a time as are worth packing together: until their sizes reach `limit`."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += size_of(item) + _COST_OF_AN_ITEM
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def concatenated_ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """For starts 0 and 7, and sizes 2 and 3, that is 0, 1, 7, 8, 9."""
    offsets = np.cumsum(sizes) - sizes
    return np.repeat(starts - offsets, sizes) + np.arange(sizes.sum())
