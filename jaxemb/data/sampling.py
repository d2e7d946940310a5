"""Randomness that depends only on the seed and on which example it is for.

So a host builds just its own rows, and a run resumes at any step, with no state to store.
"""

import zlib
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

Batch = dict[str, np.ndarray]


@dataclass(frozen=True)
class Rows:
    """Some rows of the batch for one step."""

    seed: tuple[int, ...]
    step: int
    batch_size: int
    within: range
    training: bool = True
    """Training shuffles and never ends. Evaluation makes one pass, in order."""

    def __len__(self) -> int:
        return len(self.within)

    @property
    def numbers(self) -> Int[np.ndarray, "rows"]:
        """Each row's place among all the examples of the run."""
        return self.step * self.batch_size + np.array(self.within)

    def generator(self, purpose: str, *more: int) -> np.random.Generator:
        seed = [zlib.crc32(purpose.encode()), *self.seed, *more]
        return np.random.Generator(np.random.PCG64(seed))

    def uniform(self, purpose: str, columns: int) -> Float[np.ndarray, "rows columns"]:
        generator = self.generator(purpose)
        # A double takes one draw, so this skips exactly the earlier examples' share.
        generator.bit_generator.advance(int(self.numbers[0]) * columns)  # type: ignore[attr-defined]
        return generator.random((len(self), columns))

    def examples(self, count: int) -> tuple[Int[np.ndarray, "rows"], Bool[np.ndarray, "rows"]]:
        """Which of `count` examples each row holds, and False for rows past an evaluation's end."""
        epochs, places = np.divmod(self.numbers, count)
        if not self.training:
            return places, epochs == 0
        for epoch in np.unique(epochs):
            keys = self.generator("order", int(epoch)).integers(1 << 63, size=4, dtype=np.uint64)
            places[epochs == epoch] = _permute(places[epochs == epoch], count, keys)
        return places, np.ones(len(self), bool)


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
