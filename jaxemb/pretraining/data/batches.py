"""The batches of pre-training. Each array's first axis is the batch's rows."""

from typing import NotRequired, TypedDict

import numpy as np
from jaxtyping import Float, Int


class PieceBatch(TypedDict):
    piece_ids: Int[np.ndarray, "rows length"]
    segment_ids: Int[np.ndarray, "rows length"]
    type_ids: NotRequired[Int[np.ndarray, "rows length"]]


class NextPieceBatch(PieceBatch):
    targets: Int[np.ndarray, "rows length"]
    weights: Float[np.ndarray, "rows length"]


class MaskedBatch(PieceBatch):
    positions: Int[np.ndarray, "rows masked"]
    """The pieces to predict, in order. A row with fewer is padded at weight 0."""
    targets: Int[np.ndarray, "rows masked"]
    weights: Float[np.ndarray, "rows masked"]
    pair_labels: NotRequired[Int[np.ndarray, "rows"]]
    """1 where a row's second text does not follow its first."""


class NextWordBatch(TypedDict):
    word_ids: Int[np.ndarray, "rows length"]
    targets: Int[np.ndarray, "rows length"]
    weights: Float[np.ndarray, "rows length"]


class WordBatch(TypedDict):
    """The second axis is the direction: forward, then backward."""

    characters: Int[np.ndarray, "rows 2 length characters"]
    targets: Int[np.ndarray, "rows 2 length"]
    weights: Float[np.ndarray, "rows 2 length"]
