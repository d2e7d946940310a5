"""What `embed` makes of a chunk of texts: a row for each word, piece or whole text."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from jaxemb.formats.embeddings import Embedding
from jaxemb.inference.device_pooling import Vectors
from jaxemb.inference.options import EmbedOptions
from jaxemb.inference.pipeline import Work
from jaxemb.inference.pooling import Pooler, Ranges
from jaxemb.inference.requests import Request
from jaxemb.inference.runners import Runner
from jaxemb.inference.tokens import Tokens
from jaxemb.models.architecture import Traits
from jaxemb.text.words import Span


class WordVectors:
    def __init__(self, runner: Runner, traits: Traits, options: EmbedOptions):
        self._runner, self._options = runner, options
        self.layers = options.layer_numbers(traits.depth + 1)

    def prepare(self, requests: Sequence[Request], first_line: int, notes: Counter[str]) -> Work:
        calls, tokenized = self._runner.prepare_words(requests, notes)
        options, texts = self._options, [tokens.text for tokens in tokenized]
        rows = list(map(self._rows, tokenized, calls.sizes.tolist()))
        counts = [len(ranges) for *_, ranges in rows]
        ranges = np.concatenate([ranges for *_, ranges in rows])
        ranges = ranges + np.repeat(calls.starts, counts)[:, None]
        combine = None if options.is_one_layer else options.combine

        def present(vectors: Vectors) -> list[Embedding]:
            results: list[Embedding] = []
            start = 0
            vectors = vectors[0] if options.is_one_layer or combine else vectors
            for text, (words, spans, _) in zip(texts, rows, strict=True):
                # A copy, so that keeping one result does not keep the whole chunk.
                own = vectors[..., start : start + len(words), :].copy()
                line, start = first_line + len(results), start + len(words)
                results.append(Embedding(words, None if text.from_words else spans, own, line))
            return results

        return Work(Pooler(calls, ranges, [options.pooling], combine), present)

    def _rows(self, tokens: Tokens, size: int) -> tuple[list[str], list[Span], Ranges]:
        """Each row's label, its characters, and its range of the text's `size` tokens."""
        text = tokens.text
        if self._options.unit == "word" or not text.words:
            return text.words, text.spans, tokens.ranges + tokens.markers
        if self._options.unit == "piece":
            pieces, spans = tokens.label_pieces(), list(map(tuple, tokens.spans.tolist()))
            return pieces, spans, np.arange(len(pieces))[:, None] + np.arange(2) + tokens.markers
        # The markers count, so that "first" is [CLS] and "mean" is as in sentence-transformers.
        label = " ".join(text.words) if text.from_words else text.string
        return [label], [(0, len(text.string))], np.array([[0, size]])

    def report(self, notes: Counter[str]) -> None:
        self._runner.report(notes)
