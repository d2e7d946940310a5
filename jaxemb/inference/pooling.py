"""From a vector for each piece in each layer to the rows and layers that the user asked for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxemb.formats.vectors import Embedding
from jaxemb.inference.options import Combine, EmbedOptions, Pooling
from jaxemb.text.words import Span, Text

Vectors = Float[np.ndarray, "layers rows dim"]


class Encoded(NamedTuple):
    """What a model made of one text. ELMo's pieces are its words."""

    vectors: Vectors
    """A row for each piece, between those of any start and end markers."""
    markers: int
    """How many rows come before the first piece."""
    ranges: Int[np.ndarray, "words 2"]
    label_pieces: Callable[[], tuple[list[str], list[Span]]]


def pool(vectors: Vectors, ranges: Int[np.ndarray, "words 2"], pooling: Pooling) -> Vectors:
    pooled = vectors.take(ranges[:, 1] - 1 if pooling == "last" else ranges[:, 0], axis=1)
    if pooling in ("mean", "max"):
        # Most words are one piece, so the rest get a loop.
        reduce = np.add.reduce if pooling == "mean" else np.maximum.reduce
        for word, (first, end) in enumerate(ranges.tolist()):
            if end - first > 1:
                vector = reduce(vectors[:, first:end], axis=1, out=pooled[:, word])
                if pooling == "mean":
                    vector /= end - first
    return pooled


def _combine(vectors: Vectors, combine: Combine) -> Float[np.ndarray, "rows dim"]:
    if combine == "concat":
        return np.concatenate(vectors, axis=-1)
    return vectors.mean(axis=0) if combine == "mean" else vectors.sum(axis=0)


def to_embedding(text: Text, encoded: Encoded, options: EmbedOptions, line: int) -> Embedding:
    words, spans, ranges = text.words, text.spans, encoded.ranges + encoded.markers
    if options.unit == "piece":
        words, spans = encoded.label_pieces()
        ranges = np.arange(len(words))[:, None] + [encoded.markers, encoded.markers + 1]
    elif options.unit == "sentence" and words:
        # The markers count, so that "first" is [CLS] and "mean" is as in sentence-transformers.
        words = [" ".join(words) if text.from_words else text.string]
        spans, ranges = [(0, len(text.string))], np.array([[0, encoded.vectors.shape[1]]])
    vectors = pool(encoded.vectors, ranges, options.pooling)
    if options.is_one_layer:
        vectors = vectors[0]
    elif options.combine:
        vectors = _combine(vectors, options.combine)
    return Embedding(words, None if text.from_words else spans, np.ascontiguousarray(vectors), line)
