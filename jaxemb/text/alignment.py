"""Which tokens make up which word."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.errors import Caveats
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.words import Span, Text

NO_PIECES = (
    "word(s) have no character that the tokenizer keeps, and were embedded as its unknown piece."
)


class Tokens(NamedTuple):
    """A text as pieces or as whole words, without special tokens."""

    ids: Int[np.ndarray, "tokens ..."]
    spans: Int[np.ndarray, "tokens 2"]
    word_ranges: Int[np.ndarray, "words 2"]
    """For each word, its first token and one past its last. Never empty; neighbours may overlap."""


def single_tokens(count: int) -> Int[np.ndarray, "count 2"]:
    """The ranges 0 to 1, 1 to 2, and so on."""
    return np.arange(count)[:, None] + np.arange(2)


def whole_words(texts: Iterable[Text], ids: Int[np.ndarray, "words ..."]) -> Iterator[Tokens]:
    """Gives each word of each text one token. `ids` has those of all the texts, end to end."""
    start = 0
    for text in texts:
        count = len(text.words)
        spans = np.array(text.spans, int).reshape(-1, 2)
        yield Tokens(ids[start : start + count], spans, single_tokens(count))
        start += count


def align(texts: Sequence[Text], tokenizer: Tokenizer, caveats: Caveats) -> list[Tokens]:
    """Tokenizes the texts, and gives each word the pieces whose characters overlap its own."""
    if not texts:
        return []
    pieces = tokenizer.tokenize([text.string for text in texts])
    word_spans = [text.spans for text in texts]
    word_counts = [len(spans) for spans in word_spans]
    piece_counts = [len(each.ids) for each in pieces]
    flatten = itertools.chain.from_iterable
    words = np.fromiter(flatten(flatten(word_spans)), np.int64).reshape(-1, 2)
    piece_spans = np.concatenate([each.spans for each in pieces])

    # The texts are set far apart on one axis, so that one search serves them all.
    origins = np.arange(len(word_spans))[:, None] << 32
    piece_spans = piece_spans + origins.repeat(piece_counts, axis=0)
    ranges = overlapping(piece_spans, words + origins.repeat(word_counts, axis=0))
    earlier_pieces = np.cumsum(piece_counts) - piece_counts
    ranges -= earlier_pieces.repeat(word_counts)[:, None]

    bounds = [0, *itertools.accumulate(word_counts)]
    slices = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
    aligned = [Tokens(*each, ranges[own]) for each, own in zip(pieces, slices, strict=True)]
    words_without_pieces = np.flatnonzero(ranges[:, 1] <= ranges[:, 0])
    caveats[NO_PIECES] += len(words_without_pieces)
    for text in set(np.searchsorted(bounds, words_without_pieces, side="right") - 1):
        aligned[text] = _insert_unknown(aligned[text], words[slices[text]], tokenizer.unknown)
    return aligned


def _insert_unknown(tokens: Tokens, words: Int[np.ndarray, "words 2"], unknown: int) -> Tokens:
    """Gives the unknown token to each word that has no piece."""
    first, last = tokens.word_ranges.T
    is_empty = last <= first
    ids = np.insert(tokens.ids, first[is_empty], unknown)
    spans = np.insert(tokens.spans, first[is_empty], words[is_empty], axis=0)
    inserted_before = np.cumsum(is_empty) - is_empty
    ranges = np.stack([first, np.maximum(last, first + 1)], axis=1) + inserted_before[:, None]
    return Tokens(ids, spans, ranges)


def overlapping(
    pieces: Int[np.ndarray, "pieces 2"], spans: Sequence[Span] | np.ndarray
) -> Int[np.ndarray, "spans 2"]:
    """For each span, the first piece that shares a character with it, and one past the last."""
    # Normalization can reorder accents, so the offsets are only nearly sorted.
    piece_starts, piece_ends = np.maximum.accumulate(pieces, axis=0).T
    starts, ends = np.asarray(spans).T
    first = np.searchsorted(piece_ends, starts, side="right")
    last = np.searchsorted(piece_starts, ends, side="left")
    return np.stack([first, last], axis=1)
