"""Randomness that depends only on the seed and on which example it is for.

So a host builds just its own rows, and a run resumes at any step, with no state to store.
"""

import functools
import zlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

_MOST_TABULATED = 1 << 16


@dataclass(frozen=True)
class Rows:
    """Some rows of the batch for one step."""

    seed: tuple[int, ...]
    step: int
    batch_size: int
    within: range
    training: bool = True
    """Training shuffles and never ends. Evaluation makes one pass, in order."""
    dealt: range | None = None
    """The numbers of this step's examples, for a corpus whose share of the rows varies."""

    def __len__(self) -> int:
        return len(self.within)

    @property
    def _step_numbers(self) -> range:
        usual = range(self.step * self.batch_size, (self.step + 1) * self.batch_size)
        return self.dealt or usual

    @property
    def numbers(self) -> Int[np.ndarray, "rows"]:
        """Each row's place among all the examples of the run.

        The numbers go round `batch_size` lanes, and a lane stays in about the same row.
        """
        numbers = np.arange(self._step_numbers.start, self._step_numbers.stop)
        by_lane = numbers[np.argsort(numbers % self.batch_size, kind="stable")]
        return by_lane[self.within.start : self.within.stop]

    def generator(self, purpose: str, *more: int) -> np.random.Generator:
        seed = [zlib.crc32(purpose.encode()), *self.seed, *more]
        return np.random.Generator(np.random.PCG64(seed))

    def uniform(self, purpose: str, columns: int) -> Float[np.ndarray, "rows columns"]:
        generator, earlier = self.generator(purpose), self._step_numbers.start + self.within.start
        # A double takes one draw, so this skips exactly the earlier examples' share.
        generator.bit_generator.advance(earlier * columns)  # type: ignore[attr-defined]
        return generator.random((len(self), columns))

    def examples(
        self, count: int, block: int | None = None
    ) -> tuple[Int[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
        """Which of `count` examples each row holds, and False for rows past an evaluation's end.

        With `block`, a lane takes that many neighbouring examples, shuffled, before it moves to
        another block. So a host needs only a few places of a corpus at a time.
        """
        epochs, places = np.divmod(self.numbers, count)
        if not self.training:
            return places, epochs == 0
        live = np.ones(len(self), bool)
        if not block or block > count:
            return self.shuffled("order", places, count, epochs), live
        turns, lanes = np.divmod(places, self.batch_size)
        each, longer_lanes = divmod(count, self.batch_size)
        places = lanes * each + np.minimum(lanes, longer_lanes) + turns
        blocks, whole = places // block, count // block
        moved = self.shuffled("blocks", blocks % whole, whole, epochs) * block
        moved += self.shuffled("order", places % block, block, epochs)
        return np.where(blocks < whole, moved, places), live

    def shuffled(
        self, purpose: str, places: np.ndarray, count: int, epochs: np.ndarray
    ) -> np.ndarray:
        """Where each row's place goes, under a permutation of range(count) for its epoch."""
        moved = np.empty_like(places)
        for epoch in np.unique(epochs):
            keys = self.generator(purpose, int(epoch)).integers(1 << 63, size=4, dtype=np.uint64)
            now = epochs == epoch
            if count <= _MOST_TABULATED:
                moved[now] = _permutation(count, tuple(keys))[places[now]]
            else:
                moved[now] = _permute(places[now], count, keys)
        return moved


@functools.lru_cache(32)
def _permutation(count: int, keys: tuple[int, ...]) -> np.ndarray:
    """A short permutation is quicker to make once than to work out a part of at every step."""
    return _permute(np.arange(count), count, np.array(keys, np.uint64))


def _permute(places: np.ndarray, count: int, keys: np.ndarray) -> np.ndarray:
    """Where a random permutation of range(count) sends `places`, without making all of it.

    A Feistel network permutes the next power of four; values past `count` go through again.
    """
    half = ((count - 1).bit_length() + 1) // 2 or 1
    values, pending = places.astype(np.uint64), np.ones(len(places), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & ((1 << half) - 1)
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> 32) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ mixed >> (64 - half)
        values[pending] = left << half | right
        pending = values >= count
    return values


def pick(draws: np.ndarray, count: np.ndarray | int) -> np.ndarray:
    """Uniform draws as whole numbers below `count`."""
    return (draws * count).astype(np.int64)
