"""Semantic search: the texts of a corpus that are nearest to each query."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxemb.analysis.shared_arguments import check_positive, find_corpus
from jaxemb.checkpoint.sentence_modules import Matrix
from jaxemb.errors import InputError, ModelError
from jaxemb.formats.embeddings import Embedding, unit_length
from jaxemb.formats.inputs import Data, Texts, count_of, each_text, index_of, name_inputs
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.results import Table
from jaxemb.formats.writers.vector_files import (
    MIN_COSINE_WITH_ITSELF,
    holds_vectors,
    read_embeddings,
)
from jaxemb.inference.model import Model, ModelSource, as_model
from jaxemb.inference.search.retriever import Retriever
from jaxemb.inference.search.top_k import Document, Hit
from jaxemb.tasks.kinds import as_task_model
from jaxemb.tasks.predict import predict
from jaxemb.text.words import as_string

_RERANKED = 100
_CHECKED_TEXTS = 8


def search(
    queries: Texts,
    corpus: Data,
    model: ModelSource,
    *,
    top: int = 10,
    rerank: ModelSource | None = None,
    **reading: Any,
) -> Table:
    """For each query, its `top` texts: rows with `query` and `line` (from 0), `score` and `text`.

    The search is exact, by the cosine of sentence vectors, or the dot product if the model says so.

    corpus: texts, a table, files of text, a matrix of this model's vectors, or what
        `jaxemb embed --sentences` wrote. A matrix has no texts, so its `text` is None.
    rerank: a cross-encoder, which orders each query's best 100 again, and gives the scores.
    """
    check_positive(top=top)
    options = ReadOptions.parse(reading, "search")
    asked = [as_string(query) for query in each_text(queries)]
    if blank := [number for number, query in enumerate(asked) if not query.strip()]:
        raise InputError(f"Query {blank[0]} is empty.")
    sources = None if _is_matrix(corpus) else find_corpus(corpus)
    reranker = None if rerank is None else _as_reranker(rerank)
    retriever = Retriever(as_model(model))

    if sources is None:
        matrix = np.asarray(corpus)
        rows = (Embedding([""], None, row[None], line) for line, row in enumerate(matrix))
        documents = _stored(rows, retriever, "The matrix", has_texts=False)
    elif _is_npy(sources[0]) or holds_vectors(sources[0]):
        names = name_inputs(corpus, "files")
        documents = _stored(read_embeddings(*names), retriever, names[0], not _is_npy(sources[0]))
    else:
        texts = map(as_string, each_text(sources, options, "files"))
        documents = retriever.embed_documents(texts, count_of(corpus))
    first = next(documents, None)
    if first is None:
        raise InputError("The corpus has no texts.")
    if reranker and first.text is None:
        raise InputError("A reranker reads the texts, which a matrix lacks. Embed to .parquet.")
    if not asked:
        return Table()

    vectors = retriever.embed_queries(asked)
    _check_have_directions(vectors, asked)
    count = max(top, _RERANKED) if reranker else top
    found = retriever.search(vectors, itertools.chain([first], documents), count)
    if reranker:
        found = _reranked(asked, found, reranker)
    return Table(
        {"query": number, "line": hit.line, "score": hit.score, "text": hit.text}
        for number, hits in enumerate(found)
        for hit in hits[:top]
    ).with_index(index_of(corpus))


def _is_matrix(corpus: Any) -> bool:
    dtype = getattr(corpus, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "f" and corpus.ndim == 2


def _is_npy(source: str) -> bool:
    return source.lower().endswith(".npy")


def _check_have_directions(vectors: Matrix, queries: list[str]) -> None:
    if len(zeros := np.flatnonzero(~vectors.any(axis=1))):
        raise InputError(f"The model knows no word of query {zeros[0]}, {queries[zeros[0]]!r:.60}.")


def _stored(
    results: Iterable[Embedding], retriever: Retriever, name: str, has_texts: bool
) -> Iterator[Document]:
    documents = _as_documents(results, retriever.dim, name)
    if not has_texts:
        return (each._replace(text=None) for each in documents)
    documents = (each for each in documents if each.text and each.text.strip())
    first = list(itertools.islice(documents, _CHECKED_TEXTS))
    if first:
        _check_made_by(retriever, first, name)
    return itertools.chain(first, documents)


def _check_made_by(retriever: Retriever, documents: list[Document], name: str) -> None:
    """A file does not say which model made it, so some of its texts are embedded again."""
    fresh = retriever.embed_documents([str(each.text) for each in documents], len(documents))
    old, new = (np.array([each.vector for each in side]) for side in (documents, fresh))
    cosines = (unit_length(old) * unit_length(new)).sum(axis=1)
    is_same = np.isclose(old, new).all(axis=1)  # Zeros have no cosine.
    if np.median(np.where(is_same, 1, cosines)) < MIN_COSINE_WITH_ITSELF:
        raise InputError(
            f"{name} does not hold this model's vectors for documents. Search it with the model"
            " that embedded it, or embed it again with --sentences and any document --prompt."
        )


def _as_documents(results: Iterable[Embedding], dim: int, name: str) -> Iterator[Document]:
    last_line = -1
    for result in results:
        if result.line <= last_line:
            raise InputError(
                f"{name} has two texts with the line {result.line}, so its files are from separate"
                " jobs. Search one at a time, or embed all their texts in one job."
            )
        last_line = result.line
        if not result.words:  # This is a blank text.
            continue
        if result.vectors.shape != (1, dim):
            raise InputError(
                f"{name}: text {result.line} has vectors of shape {result.vectors.shape}, and this"
                f" model gives a text one vector of {dim} numbers. Embed it with --sentences."
            )
        if not np.isfinite(result.vectors).all():
            raise InputError(f"{name}: the vector of text {result.line} is not finite.")
        yield Document(result.line, result.words[0], result.vectors[0])


def _as_reranker(source: ModelSource) -> Model:
    model = as_model(source)
    spec = model.stored.task and as_task_model(model.stored, "The reranker").spec
    if not spec or spec.kind != "regression" or len(spec.labels) > 1 or spec.pairs is False:
        raise ModelError(
            "rerank takes a cross-encoder, which gives one score for a pair of texts, such as"
            " cross-encoder/ms-marco-MiniLM-L6-v2."
        )
    return model


def _reranked(queries: list[str], found: list[list[Hit]], reranker: Model) -> list[list[Hit]]:
    pairs = [
        {"text": query, "text_pair": hit.text}
        for query, hits in zip(queries, found, strict=True)
        for hit in hits
    ]
    scores = (row["value"] for row in predict(pairs, reranker))
    rescored = [[hit._replace(score=next(scores)) for hit in hits] for hits in found]
    return [sorted(hits, key=lambda hit: -hit.score) for hits in rescored]
