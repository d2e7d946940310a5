"""Static vectors from a contextual model: each word's mean over its uses."""

import os
from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

import numpy as np

from jaxemb.analysis.senses import uses
from jaxemb.analysis.shared_arguments import check_one_layer, check_positive, find_corpus
from jaxemb.errors import InputError
from jaxemb.formats.inputs import Data, each_text
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.sources import can_reread
from jaxemb.formats.writers.static_vectors import StaticVectors, write_static_vectors
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.storage.writing import check_unused
from jaxemb.text.words import StringOrWords, Text

_ENOUGH_USES = 100


def distill(
    corpus: Data,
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
    check_positive(size=size)
    check_one_layer(layer)
    options = ReadOptions.parse(reading, "distill")
    check_unused(output)
    sources = find_corpus(list(corpus) if isinstance(corpus, Iterator) else corpus)
    if not all(map(can_reread, sources)):
        raise InputError("The corpus is read twice, so it cannot be a pipe.")
    counts = Counter(word for line in each_text(sources, options, "files") for word in _words(line))
    del counts[""]
    rows = {word: row for row, (word, _) in enumerate(counts.most_common(size))}
    if not rows:
        raise InputError("The corpus has no words.")
    loaded = as_model(model)
    sums = np.zeros((len(rows), loaded.dim), np.float32)
    seen = Counter[str]()
    lines = _needed(each_text(sources, options, "files"), rows, seen)
    for line, vectors in uses.embed_lines(loaded, lines, layer):
        for word, vector in zip(_words(line), vectors, strict=True):
            if word in rows:
                sums[rows[word]] += vector
    sums /= np.array([[seen[word]] for word in rows])
    write_static_vectors(output, StaticVectors(list(rows), sums))


def _words(line: StringOrWords) -> list[str]:
    """A space would end a word in the file."""
    return ["_".join(word.split()) for word in Text.of(line).words]


def _needed(
    lines: Iterator[StringOrWords], wanted: Container[str], seen: Counter[str]
) -> Iterator[StringOrWords]:
    """The lines that have a word with too few uses so far. `seen` counts their words."""
    for line in lines:
        words = [word for word in _words(line) if word in wanted]
        if any(seen[word] < _ENOUGH_USES for word in words):
            seen.update(words)
            yield line
