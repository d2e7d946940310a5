"""Choosing the pieces that a masked language model must predict, and hiding them."""

import math
from typing import Literal

import numpy as np
from jaxtyping import Bool

from jaxemb.pretraining.data.batches import MaskedBatch
from jaxemb.pretraining.data.encoder_rows import Examples
from jaxemb.pretraining.data.sampling import Rows, pick
from jaxemb.text.tokenizers import Tokenizer

MaskUnit = Literal["piece", "word", "span"]
Flags = Bool[np.ndarray, "rows length"]

# SpanBERT's lengths in words: geometric with p = 0.2, up to 10, which gives a mean of 3.8.
_SPAN_CHANCES = 0.8 ** np.arange(10) / (0.8 ** np.arange(10)).sum()


def max_predictions(length: int, rate: float) -> int:
    return math.ceil(rate * length)


def mask(
    examples: Examples, tokenizer: Tokenizer, rows: Rows, rate: float, unit: MaskUnit
) -> MaskedBatch:
    """Of the chosen pieces, 80% become the mask, 10% a random piece, and 10% stay."""
    ids = examples.piece_ids.copy()
    capacity = max_predictions(ids.shape[1], rate)
    budget = np.clip(np.round(rate * (examples.segment_ids > 0).sum(axis=1)), 1, capacity)
    chosen = _choose(examples.is_text, _unit_starts(examples, unit, rows), budget, rows)

    positions = np.argsort(~chosen, axis=1, kind="stable")[:, :capacity]
    weights = np.take_along_axis(chosen, positions, axis=1)
    targets = np.take_along_axis(ids, positions, axis=1)
    ordinary = np.delete(np.arange(len(tokenizer)), tokenizer.special_ids)
    random = ordinary[pick(rows.uniform("random piece", capacity), len(ordinary))]
    fate = rows.uniform("fate", capacity)
    if unit == "span":  # one draw for a whole span, or its visible parts would give it away
        begins = np.diff(positions, axis=1, prepend=-2) != 1
        fate = np.take_along_axis(fate, np.maximum.accumulate(begins * np.arange(capacity), 1), 1)
    shown = np.select(
        [~weights, fate < 0.8, fate < 0.9], [targets, tokenizer.mask, random], targets
    )
    np.put_along_axis(ids, positions, shown, axis=1)
    return {
        "piece_ids": ids,
        "segment_ids": examples.segment_ids,
        "type_ids": examples.type_ids,
        "positions": positions.astype(np.int32),
        "targets": targets,
        "weights": weights.astype(np.float32),
    }


def _unit_starts(examples: Examples, unit: MaskUnit, rows: Rows) -> Flags:
    """Where the stretches that are masked whole begin. None crosses a marker."""
    is_text, starts = examples.is_text, examples.begins_word
    if unit == "piece":
        return np.ones_like(is_text)
    if unit == "span":
        length = is_text.shape[1]
        sizes = 1 + np.searchsorted(np.cumsum(_SPAN_CHANCES), rows.uniform("span", length))
        opens_span = np.zeros((len(rows), length + 2), bool)  # by the number of a word, from 1
        np.put_along_axis(opens_span, np.minimum(1 + np.cumsum(sizes, 1), length + 1), True, 1)
        starts = starts & np.take_along_axis(opens_span, np.cumsum(starts & is_text, 1), 1)
    return starts | ~is_text | ~np.roll(is_text, 1, axis=1)


def _choose(is_text: Flags, starts: Flags, budget: np.ndarray, rows: Rows) -> Flags:
    """Take units in a random order, passing over any that would go past a row's budget."""
    count, length = is_text.shape
    flat_starts = np.flatnonzero(starts)
    sizes = np.zeros(count * length, np.int32)
    sizes[flat_starts] = unit_sizes = np.diff(flat_starts, append=count * length)
    sizes = sizes.reshape(count, length) * is_text

    order = np.argsort(rows.uniform("mask", length), axis=1)
    queue = np.take_along_axis(sizes, order, axis=1)
    taken = np.zeros_like(is_text)
    left = budget.astype(np.int32)[:, None]
    while (queue := queue * (queue <= left)).any():
        fits = (queue > 0) & (np.cumsum(queue, axis=1) <= left)
        left = left - (queue * fits).sum(axis=1, keepdims=True)
        taken, queue = taken | fits, queue * ~fits

    chosen = np.zeros_like(is_text)
    np.put_along_axis(chosen, order, taken, axis=1)
    return np.repeat(chosen.ravel()[flat_starts], unit_sizes).reshape(count, length)
