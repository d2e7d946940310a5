"""Static vectors from a contextual model: each word's mean over its uses."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxemb.analysis.corpora import Corpus, Line, find_corpus, read_corpus
from jaxemb.analysis.senses import uses
from jaxemb.errors import InputError
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.sources import can_reread
from jaxemb.formats.writers.static_vectors import StaticVectors, write_static_vectors
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.storage.writing import check_unused
from jaxemb.text.words import Text

_ENOUGH_USES = 100


def distill(
    corpus: Corpus,
    model: ModelSource,
    output: str | os.PathLike[str],
    *,
    size: int = 100_000,
    layer: int = -1,
    **reading: Any,
) -> None:
    """Write a word2vec file for the `size` commonest words: binary if its name ends in .bin.

    A line is embedded only if it holds a word that has had fewer than 100 uses.
    """
    uses.check_positive(size=size)
    uses.check_one_layer(layer)
    options = ReadOptions.parse(reading, "distill")
    check_unused(output)
    sources = find_corpus(list(corpus) if isinstance(corpus, Iterator) else corpus)
    if not all(map(can_reread, sources)):
        raise InputError("The corpus is read twice, so it cannot be a pipe.")
    counts = Counter(w for line in read_corpus(sources, options) for w in _words(line))
    del counts[""]
    rows = {word: row for row, (word, _) in enumerate(counts.most_common(size))}
    if not rows:
        raise InputError("The corpus has no words.")
    loaded = as_model(model)
    sums, seen = np.zeros((len(rows), loaded.dim), np.float32), Counter[str]()
    for line, vectors in uses.embed_lines(loaded, _needed(sources, options, rows, seen), layer):
        for word, vector in zip(_words(line), vectors, strict=True):
            if word in rows:
                sums[rows[word]] += vector
    sums /= np.array([[seen[word]] for word in rows])
    write_static_vectors(output, StaticVectors(list(rows), sums))


def _words(line: Line) -> list[str]:
    """A space would end a word in the file."""
    return ["_".join(word.split()) for word in Text.of(line.text).words]


def _needed(
    sources: list[str], options: ReadOptions, wanted: Iterable[str], seen: Counter[str]
) -> Iterator[Line]:
    for line in read_corpus(sources, options):
        words = [word for word in _words(line) if word in wanted]
        if any(seen[word] < _ENOUGH_USES for word in words):
            seen.update(words)
            yield line
