"""Rows of pieces for an encoder: pairs of texts, or documents packed end to end."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.pretraining.corpus.token_shards import (
    BEGINS_DOCUMENT,
    BEGINS_SENTENCE,
    BEGINS_WORD,
    FLAG_BITS,
    Corpus,
)
from jaxemb.pretraining.data.batches import NextPieceBatch
from jaxemb.pretraining.data.sampling import Rows, pick
from jaxemb.text.tokenizers import Tokenizer

_SHORT_SHARE = 0.1  # of pairs, which aim at a random length so that short inputs are not new
_SPECIAL_TOKENS = 2  # around each document of a packed row


class Examples(NamedTuple):
    piece_ids: Int[np.ndarray, "rows length"]
    segment_ids: Int[np.ndarray, "rows length"]
    type_ids: Int[np.ndarray, "rows length"]
    is_text: Bool[np.ndarray, "rows length"]
    """False at markers and padding."""
    begins_word: Bool[np.ndarray, "rows length"]


class TokenSpan(NamedTuple):
    start: np.ndarray
    size: np.ndarray


def count_examples(corpus: Corpus, length: int) -> int:
    """Where rows are drawn at random, an epoch has one for each row's worth of text."""
    return -(-corpus.size // (length - 2))


def count_packed_rows(corpus: Corpus, length: int) -> int:
    """The rows that hold every token, with the special tokens between documents."""
    slots = corpus.size + _SPECIAL_TOKENS * (len(corpus.documents) - 1)
    return -(-slots // (length - _SPECIAL_TOKENS))


def _block(corpus: Corpus, length: int) -> int | None:
    """How many examples make one of the corpus's blocks."""
    return corpus.block_tokens and max(corpus.block_tokens // length, 1)


def _anchors(corpus: Corpus, rows: Rows, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A position in each row's own stretch of the corpus, drawn afresh in every epoch.

    Also gives what `Rows.examples` does: the stretches' numbers, and which rows count.
    """
    count = count_examples(corpus, length)
    index, live = rows.examples(count, _block(corpus, length))
    return pick((index + rows.uniform("anchor", 1)[:, 0]) / count, corpus.size), index, live


def _in_partner_block(
    corpus: Corpus, rows: Rows, length: int, index: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """Narrow uniform draws, so that one block's rows take wrong second texts from one other.

    A host then reads two blocks for each row, and not places all over the corpus.
    """
    count, block = count_examples(corpus, length), _block(corpus, length)
    if not block:
        return draws
    own, blocks = index // block, -(-count // block)
    return (rows.shuffled("partner", own, blocks, rows.numbers // count) + draws) / blocks


def _sentence_start(corpus: Corpus, anchors: np.ndarray, reach: int) -> np.ndarray:
    """Go back to a sentence's start, unless that would put the anchor out of reach."""
    starts = corpus.sentences.start_of(anchors)
    return np.where(anchors - starts < reach, starts, anchors)


def packed_examples(corpus: Corpus, tokenizer: Tokenizer, rows: Rows, length: int) -> Examples:
    """Running text, each token in one row of an epoch. Each document is a segment of its own.

    The corpus is laid out with two slots between documents, for their special tokens, and cut into
    equal runs of slots. So a row can be found from its number alone, and its text always fits.
    """
    index, live = rows.examples(count_packed_rows(corpus, length), _block(corpus, length))
    slots = np.stack([index, index + 1]) * (length - _SPECIAL_TOKENS)
    starts, stops = corpus.documents.first_spaced(slots, gap=_SPECIAL_TOKENS)
    return _pack(corpus, tokenizer, TokenSpan(starts, (stops - starts) * live), length)


def overlapping_examples(corpus: Corpus, tokenizer: Tokenizer, rows: Rows, length: int) -> Examples:
    """The packed rows of a run of format 1 or 2, which each begin at a random sentence."""
    anchors, _, live = _anchors(corpus, rows, length)
    starts = _sentence_start(corpus, anchors, length - 2)
    return _pack(corpus, tokenizer, TokenSpan(starts, length * live), length)


def _pack(corpus: Corpus, tokenizer: Tokenizer, spans: TokenSpan, length: int) -> Examples:
    """A row for each span, with special tokens around each document, and as much as fits."""
    offsets = np.arange(length - 2)
    tokens = corpus.tokens((spans.start[:, None] + offsets) % corpus.size)
    begins = (tokens & BEGINS_DOCUMENT) > 0
    begins[:, 0] = True
    segments = np.cumsum(begins, axis=1)
    columns = offsets + 2 * segments - 1
    kept = (columns < length - 1) & (offsets < spans.size[:, None])
    row, column, segments = np.nonzero(kept)[0], columns[kept], segments[kept]
    tokens, begins = tokens[kept], begins[kept]
    ends = np.roll(begins, -1)

    shape = len(spans.start), length
    ids, segment_ids = np.zeros((2, *shape), np.int32)
    is_text, begins_word = np.zeros((2, *shape), bool)
    ids[row, column], segment_ids[row, column] = tokens >> FLAG_BITS, segments
    is_text[row, column], begins_word[row, column] = True, tokens & BEGINS_WORD
    for edge, step, marker in ((begins, -1, tokenizer.start), (ends, 1, tokenizer.end)):
        ids[row[edge], column[edge] + step] = marker
        segment_ids[row[edge], column[edge] + step] = segments[edge]
    return Examples(ids, segment_ids, np.zeros_like(ids), is_text, begins_word)


def next_piece_batch(corpus: Corpus, start_marker: int, rows: Rows, length: int) -> NextPieceBatch:
    """The corpus cut into rows, each piece the target of the one before. Documents are segments."""
    index, live = rows.examples(-(-corpus.size // length), _block(corpus, length))
    positions = index[:, None] * length + np.arange(-1, length)
    tokens = corpus.tokens(positions)
    ids, begins = (tokens >> FLAG_BITS).astype(np.int32), (tokens[:, 1:] & BEGINS_DOCUMENT) > 0
    return {
        "piece_ids": np.where(begins, np.int32(start_marker), ids[:, :-1]),
        "segment_ids": 1 + np.cumsum(begins, axis=1, dtype=np.int32),
        "targets": ids[:, 1:],
        "weights": (live[:, None] & (positions[:, 1:] < corpus.size)).astype(np.float32),
    }


def pair_examples(
    corpus: Corpus, tokenizer: Tokenizer, rows: Rows, length: int, swap: bool = False
) -> tuple[Examples, Bool[np.ndarray, "rows"]]:
    """`[CLS] A [SEP] B [SEP]`, and whether B, as happens half the time, does not follow A.

    Then B is from another document, or with `swap` the two have changed places.
    """
    room = length - 3
    anchors, index, live = _anchors(corpus, rows, length)
    is_short, short_size, coin, elsewhere = rows.uniform("pair", 4).T
    target = np.where(is_short < _SHORT_SHARE, 2 + pick(short_size, room - 1), room)

    # Whole sentences of one document up to the target, starting earlier if its end is near.
    document_start = corpus.documents.start_of(anchors)
    document_end = corpus.documents.next(anchors + 1)
    latest = corpus.sentences.next(np.maximum(document_end - target, document_start))
    start = np.minimum(_sentence_start(corpus, anchors, room), latest)
    end = np.minimum(corpus.sentences.next(start + target), document_end)
    cut = start + _cut(corpus, rows, start, np.minimum(end - start, target), room)
    first, second = TokenSpan(start, cut - start), TokenSpan(cut, end - cut)

    if swap:
        is_wrong = (coin < 0.5) & (second.size > 0)
        first, second = _fit(first, second, room)
        first, second = (
            TokenSpan(*rows) for rows in np.where(is_wrong, (second, first), (first, second))
        )
        return lay_out_pairs(corpus, tokenizer, first, second, live, length), is_wrong

    is_wrong = (coin < 0.5) | (second.size == 0)
    # A corpus without blank lines is one document, and "elsewhere" can only mean not here.
    is_most = document_end - document_start > 0.9 * corpus.size
    low, high = np.where(is_most, (start, end), (document_start, document_end))
    elsewhere = _in_partner_block(corpus, rows, length, index, elsewhere)
    other = _elsewhere(corpus, elsewhere, low, high, np.clip(second.size, 1, target - first.size))
    second = TokenSpan(*np.where(is_wrong, other, second))
    return lay_out_pairs(corpus, tokenizer, *_fit(first, second, room), live, length), is_wrong


def _cut(corpus: Corpus, rows: Rows, start: np.ndarray, size: np.ndarray, room: int) -> np.ndarray:
    """A random place to split each chunk: between sentences, or failing that between words.

    The original gives every one-sentence chunk a random B instead, which unbalances the labels.
    """
    offsets = np.arange(1, room)
    flags = corpus.tokens(start[:, None] + offsets) & (BEGINS_SENTENCE | BEGINS_WORD)
    merit = np.where(offsets < size[:, None], flags + rows.uniform("cut", room - 1), -1)
    return offsets[merit.argmax(axis=1)]


def _elsewhere(
    corpus: Corpus, draws: np.ndarray, low: np.ndarray, high: np.ndarray, size: np.ndarray
) -> TokenSpan:
    """Sentences of about `size` pieces in all, from outside the range `low` to `high`."""
    anchors = (high + pick(draws, corpus.size - (high - low))) % corpus.size
    start = corpus.sentences.start_of(anchors)
    end = corpus.sentences.next(start + size)
    end = np.minimum(end, corpus.documents.next(start + 1))
    return TokenSpan(start, end - start)


def _fit(a: TokenSpan, b: TokenSpan, room: int) -> tuple[TokenSpan, TokenSpan]:
    """The longer side loses pieces, from the end that is away from the join."""
    size = np.minimum(a.size, np.maximum(room - b.size, (room + 1) // 2))
    return TokenSpan(a.start + a.size - size, size), TokenSpan(
        b.start, np.minimum(b.size, room - size)
    )


def lay_out_pairs(
    corpus: Corpus, tokenizer: Tokenizer, a: TokenSpan, b: TokenSpan, live: np.ndarray, length: int
) -> Examples:
    column = np.arange(length)
    middle, last = a.size[:, None] + 1, (a.size + b.size)[:, None] + 2
    in_b = column > middle
    source = np.where(in_b, b.start[:, None] - 1, (a.start + a.size)[:, None]) + column - middle
    tokens = corpus.tokens(source)
    filled = (column <= last) & live[:, None]
    is_end = (column == middle) | (column == last)
    ids = np.where(is_end, tokenizer.end, tokens >> FLAG_BITS)
    ids[:, 0] = tokenizer.start
    return Examples(
        (ids * filled).astype(np.int32),
        filled.astype(np.int32),
        (in_b & filled).astype(np.int32),
        filled & ~is_end & (column > 0),
        (tokens & BEGINS_WORD) > 0,
    )
