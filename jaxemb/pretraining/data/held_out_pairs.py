"""Pairs of texts for evaluation, which between them hold each token of a corpus once.

Each document is cut into equal chunks, and each chunk into a first and a second text. Every other
row is made wrong by exchanging second texts with a distant row, so none is dropped or repeated.
"""

import numpy as np
from jaxtyping import Bool

from jaxemb.pretraining.corpus.token_shards import BEGINS_SENTENCE, BEGINS_WORD, Corpus
from jaxemb.pretraining.data.encoder_rows import Examples, TokenSpan, lay_out_pairs
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.text.tokenizers import Tokenizer


class HeldOutPairs:
    def __init__(self, corpus: Corpus, length: int):
        self._corpus, self._length = corpus, length
        # Any two texts fit in a row if neither takes more than half of it.
        self._longest_text = (length - 3) // 2
        # A chunk is shorter than two such texts, which leaves a choice of where to split it.
        longest_chunk = max(3 * self._longest_text // 2, 2)
        self._document_bounds = corpus.documents.between(0, len(corpus.documents))
        self._chunk_counts = -(-np.diff(self._document_bounds) // longest_chunk)
        self._first_chunks = np.cumulative_sum(self._chunk_counts, include_initial=True)

    def __len__(self) -> int:
        return int(self._first_chunks[-1])

    def examples(
        self, tokenizer: Tokenizer, rows: Rows, swap: bool
    ) -> tuple[Examples, Bool[np.ndarray, "rows"]]:
        """The rows, and which of them are wrong. With `swap`, a wrong row's texts change places."""
        chunks, live = rows.examples(len(self))
        first, second = self._split(chunks)
        if swap:
            is_wrong = (chunks % 2 == 1) & (second.size > 0)
            wrong_pair = second, first
        else:
            couples = np.minimum(chunks, len(self) - 1 - chunks)
            partners = len(self) - 1 - chunks
            _, other = self._split(partners)
            can_exchange = (partners != chunks) & (second.size > 0) & (other.size > 0)
            is_wrong = (couples % 2 == 1) & can_exchange
            wrong_pair = first, other
        first, second = (TokenSpan(*x) for x in np.where(is_wrong, wrong_pair, (first, second)))
        return lay_out_pairs(self._corpus, tokenizer, first, second, live, self._length), is_wrong

    def _split(self, chunks: np.ndarray) -> tuple[TokenSpan, TokenSpan]:
        """Between sentences, or failing that between words, and as near the middle as can be."""
        start, size = self._span_of(chunks)
        offsets = np.arange(1, self._longest_text + 1)
        left_over = size[:, None] - offsets
        fits = (left_over > 0) & (left_over <= self._longest_text)
        flags = self._corpus.tokens(start[:, None] + offsets) & (BEGINS_SENTENCE | BEGINS_WORD)
        imbalance = abs(left_over - offsets) / self._length
        cut = offsets[np.where(fits, flags - imbalance, -np.inf).argmax(axis=1)]
        return TokenSpan(start, cut), TokenSpan(start + cut, size - cut)

    def _span_of(self, chunks: np.ndarray) -> TokenSpan:
        documents = np.searchsorted(self._first_chunks, chunks, side="right") - 1
        origin = self._document_bounds[documents]
        size = self._document_bounds[documents + 1] - origin
        count = self._chunk_counts[documents]
        index = chunks - self._first_chunks[documents]
        start = size * index // count
        stop = size * (index + 1) // count
        return TokenSpan(origin + start, stop - start)
