"""The batch of each step: its examples' texts packed into rows, and which of them to compare."""

import math

import jax
import numpy as np
from jax.sharding import Mesh

from jaxemb.batching.sampling import Rows
from jaxemb.devices import sharding
from jaxemb.tasks.contrastive.text_items import CUT, ItemMaker
from jaxemb.tasks.contrastive.vector_loss import VectorBatch
from jaxemb.tasks.contrastive.vector_tasks import VectorTask
from jaxemb.tasks.row_layouts import Packing

_SHORTEST_ROW = 128  # Most batches then have this one length, and so share a compiled step.
_EXAMPLES_AT_ONCE = 1024


class VectorBatches:
    """Every host tokenizes the whole batch, since packing decides which texts are its own."""

    def __init__(
        self, task: VectorTask, maker: ItemMaker, mesh: Mesh, seed: int, microbatches: int
    ):
        self._task, self._maker, self._mesh, self._seed = task, maker, mesh, seed
        self._row_multiple = mesh.size * microbatches
        self._packing = Packing(_SHORTEST_ROW)

    def __call__(self, step: int) -> tuple[VectorBatch, int]:
        task, size = self._task, self._task.batch_size
        whole_batch = Rows((self._seed,), step, size, range(size))
        indices, _ = whole_batch.examples(len(task.train))
        examples = [task.train[index] for index in indices]
        by_number = task.items(examples, self._maker, whole_batch.uniform("mask", 1)[:, 0])
        items = [
            item._replace(targets=np.full(len(item.positions), number, np.int32))
            for number, item in by_number.items()
        ]
        shape, slots = self._packing.plan_step(items, self._row_multiple)
        own_rows = sharding.local_rows(self._mesh, shape.rows)
        rows = self._packing.fill(items, slots, own_rows, shape.length)
        targets = jax.tree.map(self._own_share, task.targets(examples))
        return {"rows": rows, "targets": targets}, shape.length

    def _own_share(self, array: np.ndarray) -> np.ndarray:
        """Of an array that is padded with zeros, so that the devices can share it equally."""
        count = math.ceil(len(array) / self._mesh.size) * self._mesh.size
        padded = np.zeros((count, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype))
        padded[: len(array)] = array
        return padded[sharding.local_rows(self._mesh, count)]


def count_tokens(task: VectorTask, maker: ItemMaker) -> tuple[int, int]:
    """Those of all the training examples, and how many examples have a text that is cut."""
    tokens = cut = 0
    for start in range(0, len(task.train), _EXAMPLES_AT_ONCE):
        examples = task.train[start : start + _EXAMPLES_AT_ONCE]
        items = task.items(examples, maker, np.zeros(len(examples)))
        tokens += sum(item.size() for item in items.values())
        cut += len({number % len(examples) for number, item in items.items() if item.notes == CUT})
    return tokens, cut
