"""A long array that lies in many files, perhaps in a bucket, and is read only where needed."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.formats.decoding import read_errors
from jaxemb.storage.paths import read_ranges

_LEAST_CACHE_BYTES = 16 << 20
# The cache holds this many times the pages of the largest lookup so far. A row of a batch keeps
# coming back to about six pages.
_PAGES_KEPT = 8


class FileSpan(NamedTuple):
    """Some of the array's entries, as they lie in one file."""

    path: str
    offset: int
    """In bytes."""
    length: int
    shift: int = 0
    """This is added to each entry."""


class PagedArray:
    """An array behind an LRU cache of pages. Several threads may read at once."""

    def __init__(self, spans: Sequence[FileSpan], stored: str, dtype: str, page_length: int = 1024):
        """`stored` is the entries' type in the files. `page_length` is a power of two."""
        self._spans = [span for span in spans if span.length]
        self._starts = np.cumsum([0, *(span.length for span in self._spans)])
        self._stored = np.dtype(stored)
        self._dtype = dtype
        self._page_length = page_length
        self._page_bits = page_length.bit_length() - 1
        self._changed = threading.Condition()
        self._clock = itertools.count(1)
        self._arriving: set[int] = set()
        # For each page: its slot in the cache or -1, and how far its entries move to lie there.
        self._slot_of = np.full(math.ceil(len(self) / page_length), -1, np.int32)
        self._offset_of = np.zeros(len(self._slot_of), np.int64)
        # For each slot of the cache: its entries, its page, and when it was last used.
        self._cache = np.empty((0, page_length), dtype)
        self._page_in = np.empty(0, np.int64)
        self._used = np.empty(0, np.int64)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @functools.cached_property
    def _whole(self) -> np.ndarray | None:
        """An array that the smallest cache would hold needs no pages, and so no lock."""
        is_small = len(self) * self._cache.itemsize <= _LEAST_CACHE_BYTES
        return self.read(0, len(self)) if is_small else None

    def read(self, start: int, stop: int) -> np.ndarray:
        """A range of entries, straight from the files."""
        return self._fetch([(start, stop)])[0]

    def take(self, index: Int[np.ndarray, "..."]) -> np.ndarray:
        """Entries through the cache. An index outside the array gives the nearest one inside."""
        if self._whole is not None:
            return self._whole.take(index, mode="clip")
        index = np.minimum(np.maximum(index, 0), len(self) - 1)
        pages = (index >> self._page_bits).ravel()
        # Neighbouring entries mostly share a page, which need be asked for only once.
        wanted = np.append(pages[:1], pages[1:][pages[1:] != pages[:-1]])
        with self._holding(wanted) as cache:
            return cache[index + self._offset_of[pages].reshape(index.shape)]

    def search(self, first: np.ndarray, last: np.ndarray, values: np.ndarray) -> np.ndarray:
        """For each value, the index of the last entry that is no greater, in a sorted array.

        It must be known to lie between `first` and `last`, which are less than a page apart.
        """
        if self._whole is not None:
            return self._whole.searchsorted(values, side="right") - 1
        bits = self._page_bits
        with self._holding(np.append(first, last) >> bits) as cache:
            # A range lies in one page or two. Choose the page, then bisect within it.
            page_start = np.maximum((last >> bits) << bits, first)
            is_later = cache[page_start + self._offset_of[page_start >> bits]] <= values
            first, last = np.where(is_later, (page_start, last), (first, page_start - 1))
            offset = self._offset_of[first >> bits]
            found, end = first + offset, last + offset
            for bit in reversed(range(bits)):
                tried = np.minimum(found + (1 << bit), end)
                found = np.where(cache[tried] <= values, tried, found)
            return found - offset

    @contextlib.contextmanager
    def _holding(self, pages: np.ndarray) -> Iterator[np.ndarray]:
        """The flat cache, with these pages in it. No other thread changes it meanwhile."""
        while True:
            with self._changed:
                slots = self._slot_of[pages]
                is_here = slots >= 0
                self._used[slots[is_here]] = next(self._clock)
                if is_here.all():
                    yield self._cache.ravel()
                    return
                self._make_room(len(np.unique(pages)))
                missing = set(pages[~is_here].tolist()) - self._arriving
                if not missing:  # Another thread is fetching them.
                    self._changed.wait()
                self._arriving |= missing
            self._load(sorted(missing))

    def _make_room(self, pages: int) -> None:
        least = _LEAST_CACHE_BYTES // (self._page_length * self._cache.itemsize)
        have = len(self._cache)
        most = len(self._slot_of)
        wanted = max(least, _PAGES_KEPT * pages)
        if have < min(wanted, most):
            size = min(max(wanted, have + have // 4), most)
            cache = np.empty((size, self._page_length), self._dtype)
            cache[:have] = self._cache
            self._cache = cache
            self._page_in = np.append(self._page_in, np.full(size - have, -1))
            self._used = np.append(self._used, np.zeros(size - have, np.int64))

    def _load(self, pages: list[int]) -> None:
        size = self._page_length
        contents = []
        try:
            contents = self._fetch([(page * size, (page + 1) * size) for page in pages])
        finally:
            with self._changed:
                oldest = np.argsort(self._used, kind="stable")
                for page, content, slot in zip(pages, contents, oldest, strict=False):
                    if self._page_in[slot] >= 0:
                        self._slot_of[self._page_in[slot]] = -1
                    self._cache[slot, : len(content)] = content
                    self._slot_of[page] = slot
                    self._page_in[slot] = page
                    self._offset_of[page] = (slot - page) * size
                    self._used[slot] = next(self._clock)
                self._arriving.difference_update(pages)
                self._changed.notify_all()

    def _overlaps(self, start: int, stop: int) -> Iterator[FileSpan]:
        """Where in the files a range of entries is."""
        first, last = np.searchsorted(self._starts, [start, min(stop, len(self)) - 1], "right") - 1
        for number in range(first, last + 1):
            span = self._spans[number]
            origin = int(self._starts[number])
            low, high = max(start - origin, 0), min(stop - origin, span.length)
            offset = span.offset + low * self._stored.itemsize
            yield span._replace(offset=offset, length=high - low)

    def _fetch(self, ranges: list[tuple[int, int]]) -> list[np.ndarray]:
        overlaps = [list(self._overlaps(int(start), int(stop))) for start, stop in ranges]
        wanted = [
            (path, offset, offset + length * self._stored.itemsize)
            for path, offset, length, _ in itertools.chain.from_iterable(overlaps)
        ]
        with read_errors(wanted[0][0] if wanted else ""):
            contents = iter(read_ranges(wanted))

            def entries(span: FileSpan) -> np.ndarray:
                found = np.frombuffer(next(contents), self._stored, span.length)
                return found.astype(self._dtype) + span.shift if span.shift else found

            return [
                np.concatenate(list(map(entries, group)), dtype=self._dtype) for group in overlaps
            ]
