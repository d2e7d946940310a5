"""The nearest uses of a word in context, and the nearest words among static vectors."""

import heapq
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxemb.analysis import uses
from jaxemb.analysis.uses import Corpus, Line, check_positive, places_of, unit_length
from jaxemb.errors import InputError, suggestion, warn
from jaxemb.formats.results import Table
from jaxemb.formats.sources import ReadOptions, can_reread, find_sources
from jaxemb.formats.static_vectors import read_static_vectors
from jaxemb.formats.vectors import Embedding, holds_vectors, read_embeddings
from jaxemb.inference.model import Input, ModelSource, as_model
from jaxemb.text.words import Text


def neighbors(
    word: str,
    context: Input,
    corpus: Corpus,
    model: ModelSource,
    *,
    top: int = 10,
    layer: int = -1,
    all_words: bool = False,
    **reading: Any,
) -> Table:
    """The uses in `corpus` that are nearest, by cosine, to the first use of `word` in `context`.

    `corpus` is texts, files of text, or a file that `jaxemb embed` wrote with this model and
    layer. Unless `all_words`, only uses of the same word are searched.
    """
    check_positive(top=top)
    options = ReadOptions.parse(reading, "neighbors")
    if options.pretokenized and isinstance(context, str):
        context = context.split()
    words = Text.of(context).words
    if not (places := places_of(word, words)):
        raise InputError(f"'{word}' is not a word of the context.{suggestion(word, words)}")
    files = find_sources([corpus]) if isinstance(corpus, str | os.PathLike) else []
    loaded = as_model(model)
    query = unit_length(loaded.embed([context], layers=layer)[0].vectors[places[0]])
    if files and can_reread(files[0]) and holds_vectors(files[0]):
        embedded = _stored(files, loaded.dim)
    else:
        lines = uses.read_corpus(corpus, options)
        embedded = uses.embed_lines(
            loaded, lines if all_words else uses.holding(word, lines), layer
        )
    found = _nearest(query, embedded, None if all_words else word, top)
    if not found:
        warn(f"The corpus has no use of '{word}'.")
    return found


def _stored(files: list[str], dim: int) -> Iterator[tuple[Line, Embedding]]:
    for result in read_embeddings(*files):
        if result.vectors.shape[1:] != (dim,):
            raise InputError(
                f"{files[0]} holds vectors of shape {result.vectors.shape}. Searching needs one"
                f" layer of this model, with {dim} numbers for each word."
            )
        yield Line(result.line, result.words), result


def _nearest(
    query: np.ndarray, embedded: Iterable[tuple[Line, Embedding]], word: str | None, top: int
) -> Table:
    best: list[tuple[float, int, int, dict[str, Any]]] = []
    for line, result in embedded:
        places = places_of(word, result.words) if word else list(range(len(result.words)))
        scores = unit_length(result.vectors[places]) @ query
        for rank in np.argsort(-scores)[:top]:
            if len(best) == top and scores[rank] <= best[0][0]:
                break
            row = uses.describe(line, result, places[rank])
            entry = float(scores[rank]), -line.number, -places[rank], row
            (heapq.heappush if len(best) < top else heapq.heappushpop)(best, entry)
    return Table({"score": score, **row} for score, *_, row in sorted(best, reverse=True))


def static_neighbors(word: str, vectors: str | os.PathLike[str], *, top: int = 10) -> Table:
    """The words nearest to `word` in a GloVe or word2vec file, whatever the context."""
    check_positive(top=top)
    words, table = read_static_vectors(os.fspath(vectors))
    places = [words.index(word)] if word in words else places_of(word, words)
    if not places:
        raise InputError(f"{vectors} has no vector for '{word}'.")
    scores = unit_length(table) @ unit_length(table[places[0]])
    nearest = (index for index in np.argsort(-scores)[: top + 1] if index != places[0])
    return Table([{"score": float(scores[n]), "word": words[n]} for n in nearest][:top])
