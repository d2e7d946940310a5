"""Holding out a share of the training examples, to score a run by."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

MIN_FOR_HOLDOUT = 20


def hold_out(
    examples: Sequence[T], groups: Iterable[object], share: float
) -> tuple[list[T], list[T]]:
    """The same split for every seed. The examples of one group stay on one side."""
    if len(examples) < MIN_FOR_HOLDOUT:
        return list(examples), []
    digests = [hashlib.sha256(ascii(group).encode()).digest() for group in groups]
    distinct = sorted(set(digests))
    held = set(distinct[: min(round(share * len(distinct)), len(distinct) - 1)])
    train = [each for each, digest in zip(examples, digests, strict=True) if digest not in held]
    held_out = [each for each, digest in zip(examples, digests, strict=True) if digest in held]
    return train, held_out
