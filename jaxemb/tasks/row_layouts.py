"""The ways in which items lie in a batch's rows: several to a row, or a long document in each."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.batching.packing import TOKENS_PER_DEVICE, Shape, Slot, fill_rows, pack, plan_batches
from jaxemb.batching.special_tokens import Segment
from jaxemb.devices import sharding
from jaxemb.layers.execution import map_blocks
from jaxemb.models.architecture import States
from jaxemb.tasks.items import Item, TaskBatch

Plan = tuple[Shape, list[Slot]]
"""A batch's shape, and a slot in it for each item."""
Arrays = dict[str, np.ndarray]
"""A `TaskBatch` that still has `tokens` in place of the backbone's inputs."""
Forward = Callable[[TaskBatch], States]

_ROW_LENGTHS = (32, 64, 128, 256, 384, 512)
_BLOCK_TOKENS = 8192  # The backbone reads so many tokens of a document at once in inference.


class Packing:
    """Items lie end to end, and the backbone and the head read the same rows.

    Batches take only a few recurring shapes, since each new shape must be compiled.
    """

    window = 0
    """If set, the backbone reads a row in windows of so many tokens, with a segment in each."""

    def __init__(self, shortest_row: int):
        self.shortest_row = shortest_row

    def _row_length(self, size: int) -> int:
        needed = max(size, self.shortest_row)
        fitting = [length for length in _ROW_LENGTHS if length >= needed]
        return fitting[0] if fitting else _round_up(needed, 256)

    def plan_step(self, items: Sequence[Item], row_multiple: int) -> Plan:
        """One batch of all the items, whose number of rows is a multiple of `row_multiple`."""
        sizes = [item.size() for item in items]
        length = self._row_length(max(sizes))
        slots = pack(sizes, length)
        multiples = slots[-1].row // row_multiple + 1
        step = 2 ** max(multiples.bit_length() - 4, 0)  # This leaves eight sizes in each doubling.
        return Shape(_round_up(multiples, step) * row_multiple, length), slots

    def plan_inference(self, items: Sequence[Item], mesh: Mesh) -> Iterator[Plan]:
        """As many batches as suit the devices."""
        sizes = [item.size() for item in items]
        longest = max(sizes)
        lengths = {self._row_length(size) for size in (0, min(256, longest), longest)}
        shapes = [shape for length in sorted(lengths) for shape in _shapes(length, mesh)]
        return plan_batches(sizes, shapes)

    def fill(self, items: Sequence[Item], slots: list[Slot], rows: range, length: int) -> Arrays:
        """These rows of a batch, which are one host's share of it."""
        placed = [(items[i], row - rows.start, start) for i, row, start in slots if row in rows]
        window = self.window or length
        segments: list[Segment] = []
        segment_slots = []
        for item, row, start in placed:
            offset = row * length + start
            for segment in item.segments:
                segment_slots.append(Slot(len(segments), offset // window, offset % window))
                segments.append(segment)
                offset += self.window or len(segment.tokens)
        packed = fill_rows(segments, segment_slots, Shape(len(rows) * length // window, window))

        batch = {name: array.reshape(-1, length) for name, array in packed._asdict().items()}
        batch["groups"] = np.zeros((len(rows), length), np.int32)
        like = items[0].targets
        if like is not None:
            batch["targets"] = np.zeros((len(rows), length, *like.shape[1:]), like.dtype)
        self._add_targets(batch, placed)
        return batch

    def _add_targets(self, batch: Arrays, placed: list[tuple[Item, int, int]]) -> None:
        """Mark the positions that are scored. Each item comes with its row and first column."""
        for item, row, start in placed:
            columns = start + item.positions
            batch["groups"][row, columns] = batch["segment_ids"][row, start]
            if item.targets is not None:
                batch["targets"][row, columns] = item.targets

    def for_backbone(self, batch: TaskBatch) -> TaskBatch:
        length = self.window or batch["segment_ids"].shape[1]
        return jax.tree.map(lambda rows: rows.reshape(-1, length, *rows.shape[2:]), batch)

    def run_for_inference(self, backbone: Forward, batch: TaskBatch) -> States:
        """The backbone's states, where no dropout or gradient needs the whole batch at once."""
        return backbone(batch)

    def for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        """From the backbone's states, the head's states and segment ids."""
        return states, jnp.asarray(batch["segment_ids"])

    def scores_of(self, item: Item, slot: Slot, scores: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        """An item's share of what the head gave for a batch."""
        return scores[slot.row, slot.start + item.positions]


class DocumentRows(Packing):
    """An item has a row to itself, and each of its segments has a window of that row.

    The backbone reads each window apart, so its work is linear in the document. The head reads
    the states at all the item's positions, side by side, with `Item.groups` for their segment ids.
    It may give any tree of arrays by row.
    """

    def __init__(self, window: int, max_positions: int):
        super().__init__(shortest_row=window)
        self.window, self._max_positions = window, max_positions

    def _document_length(self, item: Item) -> int:
        """One window, or a multiple of four. Past 16, there are four lengths in each doubling."""
        count = len(item.segments)
        step = 1 if count == 1 else 2 ** max(count.bit_length() - 3, 2)
        return _round_up(count, step) * self.window

    def plan_step(self, items: Sequence[Item], row_multiple: int) -> Plan:
        length = max(map(self._document_length, items))
        slots = [Slot(index, row=index, start=0) for index in range(len(items))]
        return Shape(_round_up(len(items), row_multiple), length), slots

    def plan_inference(self, items: Sequence[Item], mesh: Mesh) -> Iterator[Plan]:
        by_length = defaultdict(list)
        for index, item in enumerate(items):
            by_length[self._document_length(item)].append(index)
        for length, indices in by_length.items():
            for shape, slots in plan_batches([length] * len(indices), _shapes(length, mesh)):
                yield shape, [slot._replace(segment=indices[slot.segment]) for slot in slots]

    def _add_targets(self, batch: Arrays, placed: list[tuple[Item, int, int]]) -> None:
        batch["positions"] = np.zeros_like(batch["groups"])
        for item, row, _ in placed:
            count = len(item.positions)
            token_columns = np.flatnonzero(batch["segment_ids"][row])
            batch["positions"][row, :count] = token_columns[item.positions]
            batch["groups"][row, :count] = 1 if item.groups is None else item.groups
            if item.targets is not None:
                batch["targets"][row, :count] = item.targets

    def run_for_inference(self, backbone: Forward, batch: TaskBatch) -> States:
        rows = len(batch["segment_ids"])

        def by_window(array: Array) -> Array:
            return array.reshape(rows, -1, self.window, *array.shape[2:])

        def run_block(windows: TaskBatch) -> States:
            states = backbone(jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), windows))
            return states.reshape(rows, -1, *states.shape[1:])

        windows_at_once = max(_BLOCK_TOKENS // self.window, 1)
        states = map_blocks(run_block, windows_at_once, jax.tree.map(by_window, batch))
        return jax.lax.collapse(states, 0, 2)

    def for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        states = states.reshape(*batch["positions"].shape, -1)
        # A row can have several times as many tokens as positions. The rest would be padding.
        positions = jnp.asarray(batch["positions"])[:, : self._max_positions]
        groups = jnp.asarray(batch["groups"])[:, : self._max_positions]
        return jnp.take_along_axis(states, positions[..., None], 1), groups

    def scores_of(self, item: Item, slot: Slot, scores: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        return jax.tree.map(lambda rows: rows[slot.row], scores)


def _shapes(length: int, mesh: Mesh) -> list[Shape]:
    """A shape with one row a device, for a few items, and a full one for many."""
    full_tokens = 1536 if sharding.platform(mesh) == "cpu" else TOKENS_PER_DEVICE
    shapes = []
    for rows in {1, max(full_tokens // length, 1)}:
        # Each call has an overhead, and attention makes a token of a long row more expensive.
        cost = full_tokens / 4 + rows * length * (1 + length / 1536)
        shapes.append(Shape(rows * mesh.size, length, cost))
    return shapes


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
