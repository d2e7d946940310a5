"""Cutting a pair of texts to fit a model's length."""

import numpy as np

from jaxemb.batching.special_tokens import TokenIds


def truncate_pair(
    first: TokenIds, second: TokenIds, room: int, favour_first: bool = False
) -> tuple[TokenIds, TokenIds]:
    """Keep `room` tokens in all, cutting the longer text first.

    If both must be cut and `room` is odd, the spare token goes to the longer text, as in
    transformers. With `favour_first` it goes to the first, as in BERT's own fine-tuning code.
    """
    if len(first) + len(second) <= room:
        return first, second
    favour_first = favour_first or len(first) > len(second)
    first_length, second_length = truncated_lengths(len(first), len(second), room, favour_first)
    return first[:first_length], second[:second_length]


def truncated_lengths(
    first: int | np.ndarray, second: int | np.ndarray, room: int, favour_first: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens each text keeps, for the lengths of one pair or of many."""
    second_share = room // 2 if favour_first else room - room // 2
    second_kept = np.minimum(second, np.maximum(second_share, room - first))
    return np.minimum(first, room - second_kept), second_kept
