"""Sentence pairs, packed whole into rows. Which pairs share a row depends only on the corpus."""

from typing import TypedDict

import numpy as np
from jaxtyping import Int

from jaxemb.batching.packing import pack
from jaxemb.errors import InputError, warn
from jaxemb.pretraining.corpus.token_shards import FLAG_BITS, Corpus
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.text.vocabularies.word_level import WordVocabulary

_PACKED_TOGETHER = 1024  # pairs. Enough to fill the rows, and few enough to lie close in the corpus


class PairBatch(TypedDict):
    source_ids: Int[np.ndarray, "rows length"]
    source_segment_ids: Int[np.ndarray, "rows length"]
    previous_ids: Int[np.ndarray, "rows length"]
    """Each translation after its opening marker."""
    targets: Int[np.ndarray, "rows length"]
    """Each translation before its closing marker."""
    target_segment_ids: Int[np.ndarray, "rows length"]


class PairRows:
    """In the corpus, each source sentence is followed by its translation."""

    def __init__(self, corpus: Corpus, length: int, skip_long: bool):
        self._corpus, self._length = corpus, length
        self._bounds = corpus.sentences.between(0, len(corpus.sentences))
        sources, targets = np.diff(self._bounds).reshape(-1, 2).T
        needs = np.maximum(sources, targets + 1)
        fitting = np.flatnonzero(needs <= length)
        if len(fitting) < len(needs):
            self._report_long(needs, may_skip=skip_long and len(fitting) > 0)

        # For each pair that fits: its number, its place in its row, and the row's earliest pair.
        packed = []
        for first in range(0, len(fitting), _PACKED_TOGETHER):
            pairs = fitting[first : first + _PACKED_TOGETHER]
            order, rows, starts = np.transpose(pack(needs[pairs].tolist(), length))
            earliest = np.full(len(pairs), len(needs))
            np.minimum.at(earliest, rows, pairs[order])
            packed.append(np.stack([pairs[order], starts, earliest[rows]], axis=1))
        places = np.concatenate(packed)
        # Packing puts the longest first. In the corpus's order, the first rows are a fair sample.
        places = places[np.argsort(places[:, 2], kind="stable")]
        self._places = places[:, :2]
        self._row_bounds = np.append(np.flatnonzero(places[:, 1] == 0), len(places))

    def _report_long(self, needs: np.ndarray, may_skip: bool) -> None:
        long, corpus = np.flatnonzero(needs > self._length), self._corpus
        start, end = self._bounds[2 * long[0] :][:2]
        ids = corpus.tokens(np.arange(start, end)) >> FLAG_BITS
        opening = " ".join(corpus.vocabulary.entries[index] for index in ids[:8])
        files = " and ".join(name for name, _ in corpus.origin["sources"][:2])
        fault = (
            f"{files}: {len(long):,} pair(s) are too long for rows of {self._length:,} words. The"
            f" first is pair {long[0] + 1:,}, which begins {opening!r:.80}."
        )
        if not may_skip:
            raise InputError(
                f"{fault} Set data.length={needs.max()} to fit them all, or"
                " objective.skip_long=true to leave them out."
            )
        warn(f"{fault} They are left out.")

    def __len__(self) -> int:
        return len(self._row_bounds) - 1

    def batch(self, rows: Rows) -> PairBatch:
        block = self._corpus.block_tokens and self._corpus.block_tokens // self._length
        numbers, live = rows.examples(len(self), block)
        positions = np.full((2, len(rows), self._length), -1)  # in the corpus, of each side's words
        segment_ids = np.zeros(positions.shape, np.int32)
        for row in np.flatnonzero(live):
            places = self._places[slice(*self._row_bounds[numbers[row] :][:2])]
            for segment_id, (pair, start) in enumerate(places.tolist(), 1):
                for side in (0, 1):
                    words = range(*self._bounds[2 * pair + side :][:2])
                    positions[side, row, start : start + len(words)] = words
                    segment_ids[side, row, start : start + len(words) + side] = segment_id
        ids = np.full(positions.shape, WordVocabulary.END, np.int32)
        ids[positions >= 0] = self._corpus.tokens(positions[positions >= 0]) >> FLAG_BITS
        previous = np.roll(ids[1], 1, axis=1)  # a row ends in a closing marker, or in padding
        return {
            "source_ids": ids[0],
            "source_segment_ids": segment_ids[0],
            "previous_ids": np.where(
                previous == WordVocabulary.END, WordVocabulary.BEGIN, previous
            ),
            "targets": ids[1],
            "target_segment_ids": segment_ids[1],
        }
