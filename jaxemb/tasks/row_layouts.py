"""The ways in which items lie in a batch's rows: several to a row, or a long document in each."""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.batching.packing import TOKENS_PER_DEVICE, Shape, Slot, plan_batches
from jaxemb.devices import sharding
from jaxemb.layers.blockwise import map_blocks
from jaxemb.models.architecture import States
from jaxemb.tasks.items import Item, TaskBatch, lay_out, plan_batch, row_length

Call = tuple[Shape, list[Slot]]
Reader = Callable[[TaskBatch], States]

_BLOCK_TOKENS = 8192  # of a document, that the backbone reads at once in inference


class Packing(abc.ABC):
    shortest_row: int

    @abc.abstractmethod
    def plan_step(self, items: Sequence[Item], parts: int) -> tuple[list[Slot], int, int]:
        """Places in one batch, and its rows and length. The rows divide into so many parts."""

    @abc.abstractmethod
    def plan_calls(self, items: Sequence[Item], mesh: Mesh) -> Iterator[Call]:
        """Places in as many batches as suit the devices, for predicting."""

    @abc.abstractmethod
    def lay_out(
        self, items: Sequence[Item], places: Sequence[Slot], rows: range, length: int
    ) -> dict[str, np.ndarray]:
        """Some rows of a `TaskBatch`, with `tokens` still in place of the backbone's inputs."""

    @abc.abstractmethod
    def backbone_length(self, length: int) -> int:
        """That of the rows which the backbone reads, in a batch of this length."""

    def for_backbone(self, batch: TaskBatch) -> TaskBatch:
        length = self.backbone_length(batch["segment_ids"].shape[1])
        return jax.tree.map(lambda rows: rows.reshape(-1, length, *rows.shape[2:]), batch)

    def read_for_inference(self, backbone: Reader, batch: TaskBatch) -> States:
        """The backbone's states, where no dropout or gradient needs the whole batch at once."""
        return backbone(self.for_backbone(batch))

    @abc.abstractmethod
    def for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        """From the backbone's states, the head's states and segment ids."""

    @abc.abstractmethod
    def scores_of(self, item: Item, place: Slot, scores: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        """An item's share of what the head gave for a batch."""


class SharedRows(Packing):
    """Items lie end to end. The backbone and the head read the same rows."""

    def __init__(self, shortest_row: int):
        self.shortest_row = shortest_row

    def plan_step(self, items: Sequence[Item], parts: int) -> tuple[list[Slot], int, int]:
        return plan_batch(items, self.shortest_row, parts)

    def plan_calls(self, items: Sequence[Item], mesh: Mesh) -> Iterator[Call]:
        sizes = [item.size() for item in items]
        longest = max(sizes)
        lengths = {row_length(min(size, longest), self.shortest_row) for size in (0, 256, longest)}
        return plan_batches(sizes, [shape for n in sorted(lengths) for shape in _shapes(n, mesh)])

    def lay_out(
        self, items: Sequence[Item], places: Sequence[Slot], rows: range, length: int
    ) -> dict[str, np.ndarray]:
        return lay_out(items, places, rows, length)

    def backbone_length(self, length: int) -> int:
        return length

    def for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        return states, jnp.asarray(batch["segment_ids"])

    def scores_of(self, item: Item, place: Slot, scores: np.ndarray) -> np.ndarray:
        return scores[place.row, place.start + item.places]


class DocumentRows(Packing):
    """An item has a row to itself, and each of its segments has a window of that row.

    The backbone reads each window apart, so its work is linear in the document. The head reads
    the states at all the item's places, side by side, with `Item.groups` for their segment ids.
    It may give any tree of arrays by row.
    """

    def __init__(self, window: int, most_places: int):
        self.shortest_row = self._window = window
        self._most_places = most_places

    def _length(self, item: Item) -> int:
        """One window, or a multiple of four. Past 16, there are four lengths in each doubling."""
        count = int(item.layout[1, -1]) + 1
        step = 1 if count == 1 else 1 << max(count.bit_length() - 3, 2)
        return -(-count // step) * step * self._window

    def plan_step(self, items: Sequence[Item], parts: int) -> tuple[list[Slot], int, int]:
        places = [Slot(index, index, 0) for index in range(len(items))]
        return places, -(-len(items) // parts) * parts, max(map(self._length, items))

    def plan_calls(self, items: Sequence[Item], mesh: Mesh) -> Iterator[Call]:
        by_length = defaultdict(list)
        for index, item in enumerate(items):
            by_length[self._length(item)].append(index)
        for length, indices in by_length.items():
            for shape, places in plan_batches([length] * len(indices), _shapes(length, mesh)):
                yield shape, [place._replace(segment=indices[place.segment]) for place in places]

    def lay_out(
        self, items: Sequence[Item], places: Sequence[Slot], rows: range, length: int
    ) -> dict[str, np.ndarray]:
        names = "tokens", "segment_ids", "type_ids", "places", "groups"
        batch = {name: np.zeros((len(rows), length), np.int32) for name in names}
        if (like := items[0].targets) is not None:
            batch["targets"] = np.zeros((len(rows), length, *like.shape[1:]), like.dtype)
        for index, row, _ in (place for place in places if place.row in rows):
            item, row = items[index], row - rows.start
            tokens, windows, types = item.layout
            within_window = np.arange(item.size()) - np.searchsorted(windows, windows)
            columns, count = windows * self._window + within_window, len(item.places)
            batch["tokens"][row, columns], batch["type_ids"][row, columns] = tokens, types
            batch["segment_ids"][row, columns] = 1
            batch["places"][row, :count] = columns[item.places]
            batch["groups"][row, :count] = 1 if item.groups is None else item.groups
            if item.targets is not None:
                batch["targets"][row, :count] = item.targets
        return batch

    def backbone_length(self, length: int) -> int:
        return self._window

    def read_for_inference(self, backbone: Reader, batch: TaskBatch) -> States:
        rows = len(batch["segment_ids"])

        def by_window(array: Array) -> Array:
            return array.reshape(rows, -1, self._window, *array.shape[2:])

        def read_windows(windows: TaskBatch) -> States:
            states = backbone(jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), windows))
            return states.reshape(rows, -1, *states.shape[1:])

        windows_at_once = max(_BLOCK_TOKENS // self._window, 1)
        states = map_blocks(read_windows, windows_at_once, jax.tree.map(by_window, batch))
        return jax.lax.collapse(states, 0, 2)

    def for_head(self, states: States, batch: TaskBatch) -> tuple[States, Array]:
        states = states.reshape(*batch["places"].shape, -1)
        # A row can have several times as many tokens as places. The rest would be padding.
        places = jnp.asarray(batch["places"])[:, : self._most_places]
        groups = jnp.asarray(batch["groups"])[:, : self._most_places]
        return jnp.take_along_axis(states, places[..., None], 1), groups

    def scores_of(self, item: Item, place: Slot, scores: PyTree[np.ndarray]) -> PyTree[np.ndarray]:
        return jax.tree.map(lambda rows: rows[place.row], scores)


def _shapes(length: int, mesh: Mesh) -> list[Shape]:
    """One row a device for a few items, and a full call for many."""
    tokens = 1536 if sharding.platform(mesh) == "cpu" else TOKENS_PER_DEVICE
    return [
        Shape(rows * mesh.size, length, tokens / 4 + rows * length * (1 + length / 1536))
        for rows in {1, max(tokens // length, 1)}
    ]
