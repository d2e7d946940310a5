"""Fitting sequences of any lengths into a few fixed shapes, with little left empty."""

import bisect
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_FULL_ENOUGH = 0.97

TOKENS_PER_DEVICE = 16_384
"""In a full call on an accelerator."""


class Shape(NamedTuple):
    rows: int
    length: int
    cost: float
    """Of one call, in any unit."""


class Place(NamedTuple):
    sequence: int
    row: int
    start: int


def pack_rows(
    lengths: Sequence[int], shapes: Sequence[Shape]
) -> Iterator[tuple[Shape, list[Place]]]:
    """Plan calls, longest sequences first, each in the shape that does most work for its cost."""
    waiting = sorted((length, index) for index, length in enumerate(lengths))
    by_promise = sorted(shapes, key=lambda shape: shape.cost / (shape.rows * shape.length))
    while waiting:
        tried = []
        for shape in (shape for shape in by_promise if shape.length >= waiting[-1][0]):
            places, left = _fill(shape, waiting)
            used = sum(lengths[place.sequence] for place in places)
            tried.append((used / shape.cost, shape, places, left))
            if used >= _FULL_ENOUGH * shape.rows * shape.length:
                break
        _, shape, places, waiting = max(tried, key=lambda attempt: attempt[0])
        yield shape, places


def _fill(
    shape: Shape, waiting: list[tuple[int, int]]
) -> tuple[list[Place], list[tuple[int, int]]]:
    """Give each row the longest sequence that still fits, until none does."""
    places, left = [], list(waiting)
    for row in range(shape.rows):
        start = 0
        while fitting := bisect.bisect_left(left, (shape.length - start + 1,)):
            length, index = left.pop(fitting - 1)
            places.append(Place(index, row, start))
            start += length
    return places, left


def fill_rows(lengths: Sequence[int], length: int) -> list[Place]:
    """Places in as few rows as will do."""
    waiting = sorted((size, index) for index, size in enumerate(lengths))
    return _fill(Shape(len(lengths), length, 0), waiting)[0]


def pack_lanes(lengths: Sequence[int], lanes: int) -> tuple[list[Place], int]:
    """Lay sequences end to end in lanes of nearly equal length. Also gives the longest lane's."""
    ends = [(0, lane) for lane in range(lanes)]
    places = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        start, lane = ends[0]
        heapq.heapreplace(ends, (start + lengths[index], lane))
        places.append(Place(index, lane, start))
    return sorted(places), max(ends)[0]


def in_chunks(
    items: Iterable[T], text_of: Callable[[T], Sized], characters: int
) -> Iterator[list[T]]:
    """As many items at a time as are worth packing together."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += len(text_of(item)) + 8  # even a blank line has a cost
        if size >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
