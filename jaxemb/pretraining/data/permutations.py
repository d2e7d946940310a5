"""XLNet's batches: rows that read on through the corpus, their targets, and an order for those.

A row is `REUSED A <sep> B <sep> <cls>`. REUSED is its first half. Only that goes into the memory,
and the same row of the next step begins where it ends. A goes on from it, and B, half the time,
from A. So A is text that the next step will predict, and the first half must never see the second.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.errors import InputError
from jaxemb.pretraining.corpus.token_shards import (
    BEGINS_SENTENCE,
    BEGINS_WORD,
    BLOCK_TOKENS,
    FLAG_BITS,
    Corpus,
)
from jaxemb.pretraining.data.batches import MaskedBatch
from jaxemb.pretraining.data.encoder_rows import Examples
from jaxemb.pretraining.data.sampling import Rows, pick
from jaxemb.text.tokenizers import Tokenizer

Flags = Bool[np.ndarray, "rows length"]

SHORTEST_ROW = 10  # whose second half has room for three markers and two pieces
_SPAN_CHANCES = 1 / np.arange(1, 6) / (1 / np.arange(1, 6)).sum()  # of 1 to 5 words


class PermutedBatch(MaskedBatch):
    order: Int[np.ndarray, "rows length"]
    """Each piece's turn, as `XLNet` takes it."""


class RowShape(NamedTuple):
    length: int
    targets: int
    remembered: int
    """The pieces before the row that its memory holds."""

    @property
    def reused(self) -> int:
        return self.length // 2

    def spare_pieces(self, corpus: Corpus) -> int:
        """What a corpus has beyond a row's memory, the row, and another place to take B from."""
        needed = self.remembered + 2 * self.length
        if corpus.size < needed:
            raise InputError(
                f"A corpus has {corpus.size:,} pieces, and XLNet needs {needed:,}, so that no row"
                " holds its own answers. Give more text, or lower data.length or objective.memory."
            )
        return corpus.size - needed


def permuted_batch(
    corpus: Corpus, tokenizer: Tokenizer, rows: Rows, shape: RowShape, overlapping: bool = False
) -> PermutedBatch:
    """Evaluation scores only first halves, which hold each token once, unless `overlapping`."""
    # The corpus is a ring, and the rows of a batch are spread evenly around it.
    lane, offset = -(-corpus.size // rows.batch_size), rows.step * shape.reused
    starts = np.array(rows.within) * lane + offset
    examples = _lay_out(corpus, tokenizer, rows, starts, shape)
    positions = choose_targets(examples, rows, shape.targets)
    is_ordinary = examples.is_text.copy()
    np.put_along_axis(is_ordinary, positions, False, axis=1)
    # How much of a row lies within its own lane, where another row will not come to it.
    unread = np.minimum(lane - offset, corpus.size - starts)[:, None]
    is_scored = unread > 0 if overlapping else positions < np.minimum(unread, shape.reused)
    return {
        "piece_ids": examples.piece_ids,
        "segment_ids": examples.segment_ids,
        "type_ids": examples.type_ids,
        "order": choose_order(is_ordinary, rows, shape.reused),
        "positions": positions,
        "targets": np.take_along_axis(examples.piece_ids, positions, axis=1),
        "weights": np.ones(positions.shape, np.float32) * (rows.training | is_scored),
    }


def _lay_out(
    corpus: Corpus, tokenizer: Tokenizer, rows: Rows, starts: np.ndarray, shape: RowShape
) -> Examples:
    length, spare = shape.length, shape.spare_pieces(corpus)
    cuts = length - shape.reused - 4  # places at which A can end, and leave a piece for B

    def break_after(firsts: np.ndarray, purpose: str) -> np.ndarray:
        """How far on a random sentence begins, or failing that a word."""
        tokens = corpus.tokens((firsts[:, None] + np.arange(cuts)) % corpus.size)
        flags = tokens & (BEGINS_SENTENCE | BEGINS_WORD)
        return (flags + rows.uniform(purpose, cuts)).argmax(axis=1)

    middle = shape.reused + 1 + break_after(starts + shape.reused + 1, "cut")
    # The far side of the ring moves along with the row, so a host reads few places at a time.
    (coin, place), near = rows.uniform("pair", 2).T, min(spare, BLOCK_TOKENS)
    elsewhere = starts + length + (spare - near) // 2 + pick(place, near)
    second = np.where(coin < 0.5, elsewhere + break_after(elsewhere, "other"), starts + middle)

    column, middle = np.arange(length), middle[:, None]
    in_second = column > middle
    source = np.where(in_second, second[:, None] - middle - 1, starts[:, None]) + column
    tokens = corpus.tokens(source % corpus.size)
    is_text = (column != middle) & (column < length - 2)
    ids = np.where(is_text, tokens >> FLAG_BITS, tokenizer.end).astype(np.int32)
    type_ids = in_second.astype(np.int32)
    ids[:, -1], type_ids[:, -1] = tokenizer.start, 2
    return Examples(ids, np.ones_like(ids), type_ids, is_text, (tokens & BEGINS_WORD) > 0)


def choose_targets(examples: Examples, rows: Rows, count: int) -> Int[np.ndarray, "rows targets"]:
    """Spans of n words, each somewhere within a stretch of its own that is in proportion to n.

    To make exactly `count` pieces, random spans are left out, or single pieces are added.
    """
    is_text, length = examples.is_text, examples.is_text.shape[1]
    sizes = 1 + np.searchsorted(np.cumsum(_SPAN_CHANCES)[:-1], rows.uniform("span", length))
    stretches = sizes * length / count
    slack = (stretches - sizes) * rows.uniform("span start", length)
    firsts = (np.cumsum(stretches, axis=1) - stretches + slack + 0.5).astype(int)

    begins = examples.begins_word & is_text
    words = np.cumsum(begins, axis=1) - begins[:, :1]
    # For each piece, the last span that begins at or before its word, or -1.
    spans = np.array(
        [np.searchsorted(*row, side="right") - 1 for row in zip(firsts, words, strict=True)]
    )
    in_span = (spans >= 0) & (words < np.take_along_axis(firsts + sizes, spans, axis=1))
    draws = rows.uniform("target", length)
    turns = np.where(in_span, np.take_along_axis(draws, spans, axis=1), 1 + draws)
    taken = np.argsort(np.where(is_text, turns, np.inf), axis=1, kind="stable")[:, :count]
    return np.sort(taken, axis=1).astype(np.int32)


def choose_order(is_ordinary: Flags, rows: Rows, reused: int) -> Int[np.ndarray, "rows length"]:
    """In each half, the ordinary pieces share the first turn. Targets and markers follow singly."""
    length = is_ordinary.shape[1]
    shuffled = 1 + np.argsort(rows.uniform("turn", length), axis=1)
    halves = (np.arange(length) >= reused) * (length + 1)
    return (halves + np.where(is_ordinary, 0, shuffled)).astype(np.int32)
