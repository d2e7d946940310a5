"""The nearest uses of a word in context."""

import heapq
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxemb.analysis.senses import uses
from jaxemb.analysis.senses.passages import Forms, Passage
from jaxemb.analysis.senses.uses import Use, Uses, Vectors
from jaxemb.analysis.shared_arguments import Corpora, check_one_layer, check_positive, find_corpora
from jaxemb.errors import InputError, suggestion, warn
from jaxemb.formats.embeddings import Embedding, unit_length
from jaxemb.formats.inputs import each_text, index_of
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.texts import Words
from jaxemb.formats.writers.vector_files import (
    MIN_COSINE_WITH_ITSELF,
    holds_vectors,
    read_embeddings,
)
from jaxemb.inference.model import Model, ModelSource, as_model
from jaxemb.text.alignment import overlapping
from jaxemb.text.words import StringOrWords, Text, word_spans


def neighbors(
    word: str | Iterable[str],
    context: StringOrWords,
    corpus: Corpora,
    model: ModelSource,
    *,
    top: int = 10,
    layer: int = -1,
    all_words: bool = False,
    match_case: bool = False,
    **reading: Any,
) -> Uses:
    """The uses in `corpus` that are nearest, by cosine, to the first use of `word` in `context`.

    word: a word, a phrase, or a list of forms. Unless `all_words`, only its uses are searched.
    corpus: texts, a table, files of text, or a file that `jaxemb embed` wrote with this model and
        layer. A dict from names to those gives the `top` uses of each.
    """
    check_positive(top=top)
    check_one_layer(layer)
    forms = Forms(word, match_case)
    options = ReadOptions.parse(reading, "neighbors")
    (sentence,) = each_text(iter([context]), options)
    asked = forms.find(0, sentence)
    if not asked.spans:
        nearest = suggestion(forms.forms[0], Text.of(asked.text).words)
        raise InputError(f"{forms} is not a word of the context.{nearest}")
    corpora = find_corpora(corpus)
    loaded = as_model(model)
    wanted = None if all_words else forms
    query = unit_length(loaded.embed_spans([asked.text], asked.spans[:1], layers=layer)[0])
    found = Uses()
    for name, sources in corpora.items():
        if holds_vectors(sources[0]):
            _check_made_by(loaded, layer, sources)
            embedded = _stored(sources, wanted)
        else:
            embedded = _embedded(each_text(sources, options, "files"), wanted, loaded, layer)
        rows = _nearest(query, embedded, top)
        if not rows:
            which = "The corpus" if name is None else f"The corpus '{name}'"
            warn(f"{which} has no use of {forms}.")
        found += (Use(uses.corpus_column(name) | row, row.vector) for row in rows)
    return found.with_index(index_of(corpus))


def _check_made_by(model: Model, layer: int, files: list[str]) -> None:
    """A file does not say which model made it, so its first text is embedded again."""
    first = next((result for result in read_embeddings(*files) if result.words), None)
    if first is None:
        return
    if first.vectors.shape[1:] != (model.dim,):
        raise InputError(
            f"{files[0]} holds vectors of shape {first.vectors.shape}. Searching needs one"
            f" layer of this model, with {model.dim} numbers for each word."
        )
    fresh = model.embed([{"text": _text_of(first)}], layer=layer)[0]
    if fresh.words == first.words:
        cosines = (unit_length(fresh.vectors) * unit_length(first.vectors)).sum(axis=-1)
        is_same = np.isclose(fresh.vectors, first.vectors).all(axis=-1)  # Zeros have no cosine.
        if np.median(np.where(is_same, 1, cosines)) >= MIN_COSINE_WITH_ITSELF:
            return
    raise InputError(
        f"{files[0]} does not hold this model's word vectors of layer {layer}. Search it with the"
        " model and the layer that embedded it, or embed the corpus again."
    )


def _text_of(result: Embedding) -> str | Words:
    """The text that was embedded, with spaces for whatever stood between its words."""
    if result.spans is None:
        return Words(result.words)
    text = ""
    previous_end = 0
    for word, (start, end) in zip(result.words, result.spans, strict=True):
        text += " " * (start - previous_end) + word
        previous_end = end
    return text


def _embedded(
    lines: Iterable[StringOrWords], forms: Forms | None, model: Model, layer: int
) -> Iterator[tuple[Passage, Vectors]]:
    if forms:
        return uses.embed_uses(model, forms.passages(lines), layer)
    embedded = enumerate(uses.embed_lines(model, lines, layer))
    return ((Passage.of_every_word(line, text), vectors) for line, (text, vectors) in embedded)


def _stored(files: list[str], forms: Forms | None) -> Iterator[tuple[Passage, Vectors]]:
    """A file has only whole words' vectors, so a use gets the mean of those that it touches."""
    for result in read_embeddings(*files):
        if not forms:
            yield Passage.of_every_word(result.line, result.words), result.vectors
            continue
        passage = forms.find(result.line, result.words)
        if passage.spans:
            touched = overlapping(np.array(word_spans(result.words)), passage.spans)
            yield passage, np.array([result.vectors[slice(*own)].mean(axis=0) for own in touched])


def _nearest(query: np.ndarray, embedded: Iterable[tuple[Passage, Vectors]], top: int) -> list[Use]:
    best: list[tuple[float, int, Use]] = []  # This is a heap. Of equal scores, the earlier wins.
    searched = 0
    for passage, vectors in embedded:
        scores = unit_length(vectors) @ query
        for index in np.argsort(-scores, kind="stable")[:top]:
            score = float(scores[index])
            if len(best) == top and score <= best[0][0]:
                break
            columns = {"score": score, **passage.describe(passage.spans[index])}
            entry = score, -(searched + int(index)), Use(columns, vectors[index].copy())
            heapq.heappush(best, entry)
            if len(best) > top:
                heapq.heappop(best)
        searched += len(scores)
    return [row for *_, row in sorted(best, reverse=True)]
