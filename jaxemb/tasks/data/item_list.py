"""Many items in little memory."""

import array
from collections.abc import Sequence

import numpy as np

from jaxemb.tasks.items import Item


class _Arrays:
    """Arrays that differ only in length, end to end in one buffer. Or else all are None."""

    def __init__(self, dtype: type | None = None):
        self._buffer = bytearray()
        self._offsets = array.array("q", [0])
        self._dtype = dtype and np.dtype(dtype)
        self._row_shape: tuple[int, ...] | None = None

    def append(self, values: np.ndarray | None) -> None:
        if values is None:
            return
        if self._row_shape is None:
            self._row_shape = values.shape[1:]
        if self._dtype is None:
            self._dtype = values.dtype
        self._buffer += values.astype(self._dtype, copy=False).tobytes()
        self._offsets.append(len(self._buffer))

    def get(self, index: int) -> np.ndarray | None:
        if self._row_shape is None:
            return None
        own = self._buffer[self._offsets[index] : self._offsets[index + 1]]
        return np.frombuffer(own, self._dtype).reshape(-1, *self._row_shape)


class ItemList(Sequence[Item]):
    """Each NumPy array costs over 100 bytes besides its numbers, so an item is built on demand."""

    def __init__(self) -> None:
        self._layouts = _Arrays(np.int32)
        self._places = _Arrays(np.int32)
        self._groups = _Arrays(np.int32)
        self._targets = _Arrays()
        self._notes: list[object] = []

    def append(self, item: Item) -> None:
        self._layouts.append(item.layout.T)
        self._places.append(item.places)
        self._groups.append(item.groups)
        self._targets.append(item.targets)
        self._notes.append(item.notes)

    def __len__(self) -> int:
        return len(self._notes)

    def __getitem__(self, index: int) -> Item:  # type: ignore[override]
        index = range(len(self))[index]
        layout, places = self._layouts.get(index), self._places.get(index)
        assert layout is not None and places is not None
        targets, groups = self._targets.get(index), self._groups.get(index)
        return Item(layout.T, places, targets, self._notes[index], groups)
