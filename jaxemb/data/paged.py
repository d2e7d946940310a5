"""A long array that lies in many files, perhaps in a bucket, and is read only where needed."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.formats.decoding import reading
from jaxemb.storage.paths import read_ranges

_LEAST_CACHE_BYTES = 32 << 20
_PAGES_KEPT = 8  # for each page of the widest lookup: a row of a batch returns to about six


class Stretch(NamedTuple):
    """Some of the array's entries, as they lie in one file."""

    path: str
    offset: int
    """In bytes."""
    length: int
    shift: int = 0
    """Is added to each entry."""


class PagedArray:
    """Keeps the pages that were last used. Several threads may read at once."""

    def __init__(
        self, stretches: Sequence[Stretch], stored: str, dtype: str, page_length: int = 1024
    ):
        self._stretches = [stretch for stretch in stretches if stretch.length]
        self._starts = np.cumsum([0, *(stretch.length for stretch in self._stretches)])
        self._stored, self._dtype, self._page_length = np.dtype(stored), dtype, page_length
        self._changed = threading.Condition()
        self._clock = itertools.count(1)
        self._arriving: set[int] = set()
        self._slot_of = np.full(-(-len(self) // page_length), -1, np.int32)
        # For each slot of the cache: its entries, its page, and when it was last used.
        self._cache = np.empty((0, page_length), dtype)
        self._page_in = np.empty(0, np.int64)
        self._used = np.empty(0, np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range of entries, straight from the files."""
        return self._fetch([(start, stop)])[0]

    def take(self, index: Int[np.ndarray, "..."]) -> np.ndarray:
        """Entries through the cache. An index outside the array gives the nearest one inside."""
        index = np.minimum(np.maximum(index, 0), len(self) - 1)
        pages = index // self._page_length
        while True:
            with self._changed:
                slots = self._slot_of[pages]
                if slots.min(initial=0) >= 0:
                    self._used[slots] = next(self._clock)
                    return self._cache.take(index + (slots - pages) * self._page_length)
                self._used[slots[slots >= 0]] = next(self._clock)
                self._make_room(len(np.unique(pages)))
                missing = set(np.unique(pages[slots < 0]).tolist()) - self._arriving
                if not missing:  # another thread is fetching them
                    self._changed.wait()
                self._arriving |= missing
            self._load(sorted(missing))

    def _make_room(self, pages: int) -> None:
        least = _LEAST_CACHE_BYTES // (self._page_length * self._cache.itemsize)
        have, most = len(self._cache), len(self._slot_of)
        if have < min(max(least, _PAGES_KEPT * pages), most):
            size = min(max(least, _PAGES_KEPT * pages, have + have // 4), most)
            cache = np.empty((size, self._page_length), self._dtype)
            cache[:have], self._cache = self._cache, cache
            self._page_in = np.append(self._page_in, np.full(size - have, -1))
            self._used = np.append(self._used, np.zeros(size - have, np.int64))

    def _load(self, pages: list[int]) -> None:
        size, contents = self._page_length, []
        try:
            contents = self._fetch([(page * size, (page + 1) * size) for page in pages])
        finally:
            with self._changed:
                oldest = np.argsort(self._used, kind="stable")
                for page, content, slot in zip(pages, contents, oldest, strict=False):
                    if self._page_in[slot] >= 0:
                        self._slot_of[self._page_in[slot]] = -1
                    self._cache[slot, : len(content)] = content
                    self._slot_of[page], self._page_in[slot] = slot, page
                    self._used[slot] = next(self._clock)
                self._arriving.difference_update(pages)
                self._changed.notify_all()

    def _overlaps(self, start: int, stop: int) -> Iterator[Stretch]:
        """Where in the files a range of entries is."""
        first, last = np.searchsorted(self._starts, [start, min(stop, len(self)) - 1], "right") - 1
        for number in range(first, last + 1):
            stretch, origin = self._stretches[number], int(self._starts[number])
            low, high = max(start - origin, 0), min(stop - origin, stretch.length)
            offset = stretch.offset + low * self._stored.itemsize
            yield stretch._replace(offset=offset, length=high - low)

    def _fetch(self, ranges: list[tuple[int, int]]) -> list[np.ndarray]:
        overlaps = [list(self._overlaps(int(start), int(stop))) for start, stop in ranges]
        wanted = [
            (path, offset, offset + length * self._stored.itemsize)
            for path, offset, length, _ in itertools.chain.from_iterable(overlaps)
        ]
        with reading(wanted[0][0] if wanted else ""):
            contents = iter(read_ranges(wanted))

            def entries(stretch: Stretch) -> np.ndarray:
                found = np.frombuffer(next(contents), self._stored, stretch.length)
                return found.astype(self._dtype) + stretch.shift if stretch.shift else found

            return [
                np.concatenate(list(map(entries, group)), dtype=self._dtype) for group in overlaps
            ]
