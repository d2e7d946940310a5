"""ELMo's batches: each row reads on through shuffled sentences, laid end to end.

An epoch's stream is cut into as many equal lanes as the batch has rows. Finding a place in it
must not need a shuffle of the whole corpus, so blocks of sentences are shuffled, and then the
sentences within each block.
"""

import functools

import numpy as np

from jaxemb.data.corpus import FLAG_BITS, Corpus
from jaxemb.data.sampling import Batch, Rows
from jaxemb.text.characters import spell, spell_markers
from jaxemb.text.vocabulary import WordVocabulary

_BLOCK_SENTENCES = 1024


class SentenceStreams:
    def __init__(self, corpus: Corpus, word_length: int):
        self._corpus, self._word_length = corpus, word_length
        count = len(corpus.sentences) - 1
        self._block_starts = np.append(np.arange(0, count, _BLOCK_SENTENCES), count)
        # A sentence of n words takes n + 1 steps: its closing marker is predicted, never read.
        self._block_steps = np.diff(corpus.sentences[self._block_starts] + self._block_starts)
        self._steps = corpus.size + count
        self._block_order = functools.lru_cache(8)(self._order_blocks)
        self._block = functools.lru_cache(1024)(self._lay_out_block)

    def count_batches(self, batch_size: int, length: int) -> int:
        return -(-self._lane_steps(batch_size) // length)

    def _lane_steps(self, batch_size: int) -> int:
        return -(-self._steps // batch_size)

    def batch(self, rows: Rows, length: int) -> Batch:
        """Arrays of shape (rows, 2, length, ...): forward, then backward."""
        lane_steps = self._lane_steps(rows.batch_size)
        epochs, offsets = np.divmod(rows.step * length + np.arange(length), lane_steps)
        places = np.array(rows.within)[:, None] * lane_steps + offsets
        live = rows.training | ((epochs == 0) & (places < self._steps))
        # Without the step and the rows, as the key of what holds for the whole run.
        run = Rows(rows.seed, 0, 0, range(0), rows.training)
        steps = np.empty((len(rows), 2, length, 2), np.int64)
        for backward in (0, 1):
            for epoch in np.unique(epochs).tolist():
                now = epochs == epoch
                found = self._read(run, epoch, backward, places[:, now] % self._steps)
                steps[:, backward, now] = found
        inputs, targets = steps[..., 0], steps[..., 1]
        known = targets < len(self._corpus.vocabulary)
        return {
            "characters": self._spell(inputs),
            "targets": np.where(known, targets, WordVocabulary.UNKNOWN).astype(np.int32),
            "weights": np.stack([live, live], axis=1).astype(np.float32),
        }

    def _read(self, run: Rows, epoch: int, backward: int, places: np.ndarray) -> np.ndarray:
        order, starts = self._block_order(run, epoch, backward)
        slots = np.searchsorted(starts, places, side="right") - 1
        steps = np.empty((*places.shape, 2), np.int64)
        for slot in np.unique(slots):
            here = slots == slot
            block = self._block(run, epoch, backward, int(order[slot]))
            steps[here] = block[places[here] - starts[slot]]
        return steps

    def _order_blocks(self, run: Rows, epoch: int, backward: int) -> tuple[np.ndarray, np.ndarray]:
        order = _order(run, len(self._block_steps), backward, "blocks", epoch)
        return order, np.cumulative_sum(self._block_steps[order], include_initial=True)

    def _lay_out_block(self, run: Rows, epoch: int, backward: int, block: int) -> np.ndarray:
        """The word read and the word predicted at each step of a block."""
        first, last = self._block_starts[block : block + 2]
        bounds = self._corpus.sentences[first : last + 1]
        order = _order(run, last - first, backward, "sentences", epoch, block)
        sizes = np.diff(bounds)[order]
        ends = np.cumsum(sizes)
        offsets = np.arange(ends[-1]) - np.repeat(ends - sizes, sizes)
        if backward:
            positions = np.repeat(bounds[order + 1] - 1, sizes) - offsets
            opening, closing = WordVocabulary.END, WordVocabulary.BEGIN
        else:
            positions = np.repeat(bounds[order], sizes) + offsets
            opening, closing = WordVocabulary.BEGIN, WordVocabulary.END
        words = self._corpus.tokens(positions) >> FLAG_BITS
        return np.stack(
            [np.insert(words, ends - sizes, opening), np.insert(words, ends, closing)], 1
        )

    def _spell(self, words: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(words, return_inverse=True)
        ids = spell(self._corpus.spellings[distinct].tolist(), self._word_length)
        is_marker = distinct <= WordVocabulary.END
        ids[is_marker] = spell_markers(self._word_length)[distinct[is_marker]]
        return ids.astype(np.int16)[index]


def _order(run: Rows, count: int, backward: int, purpose: str, *more: int) -> np.ndarray:
    if run.training:
        return run.generator(purpose, backward, *more).permutation(count)
    return np.arange(count)[:: -1 if backward else 1]
