"""Scores of a model's vectors on whole texts. docs/use/scores.md states the rules."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxemb.errors import InputError
from jaxemb.evaluation.correlation import correlations
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.readers.pairs.beir import Query, Retrieval
from jaxemb.formats.readers.pairs.sentence_pairs import RatedPair, read_rated_pairs
from jaxemb.formats.readers.pairs.text_benchmarks import TextTestKind, read_pairs, read_retrieval
from jaxemb.formats.readers.pairs.use_pairs import UsePair, read_use_pairs
from jaxemb.formats.reading import RecordOptions
from jaxemb.inference.model import Model
from jaxemb.inference.search.retriever import Retriever

Cosines = Float[np.ndarray, " pairs"]
Labels = Bool[np.ndarray, " pairs"]

_FOLDS = 10
_TOP, _DEEP = 10, 100
_QUIET_TEXTS = 1000  # Fewer are embedded with no progress bar.


class TextTest(NamedTuple):
    """Its data has been read and checked, so that any model can be scored."""

    score: Callable[[Model], dict[str, Any]]
    metrics: tuple[str, ...]
    """The scores that can pick the best checkpoint, the usual one first."""


def read_text_test(kind: TextTestKind, names: Sequence[str], options: RecordOptions) -> TextTest:
    match kind:
        case "sentence-similarity":
            return similarity_test(read_pairs(read_rated_pairs, names, options))
        case "retrieval":
            return retrieval_test(read_retrieval(names, options))
        case "words-in-context":
            return use_test(read_pairs(read_use_pairs, names, options))
    raise InputError("Minimal pairs score a language model, and not its vectors.")


def similarity_test(pairs: Sequence[RatedPair]) -> TextTest:
    if len({pair.rating for pair in pairs}) < 2:
        raise InputError("All the pairs have the same rating, and a correlation needs two.")
    return TextTest(functools.partial(_similarity_scores, pairs), ("spearman", "pearson"))


def _similarity_scores(pairs: Sequence[RatedPair], model: Model) -> dict[str, Any]:
    texts = dict.fromkeys(text for pair in pairs for text in (pair.first, pair.second))
    rows = {text: row for row, text in enumerate(texts)}
    # As a table, so that no text is taken for the name of a file.
    table = [{"text": text} for text in texts]
    vectors = unit_length(model.embed_sentences(table, progress=len(texts) > _QUIET_TEXTS))
    cosines = [float(vectors[rows[pair.first]] @ vectors[rows[pair.second]]) for pair in pairs]
    if len(set(cosines)) == 1:
        raise InputError("The model gives all the pairs one cosine. Does it know their words?")
    return correlations([pair.rating for pair in pairs], cosines) | {"pairs": len(pairs)}


def retrieval_test(test: Retrieval) -> TextTest:
    metrics = "ndcg_at_10", "recall_at_100", "mrr_at_10"
    return TextTest(functools.partial(_retrieval_scores, test), metrics)


def _retrieval_scores(test: Retrieval, model: Model) -> dict[str, Any]:
    retriever = Retriever(model)
    queries = retriever.embed_queries([query.text for query in test.queries])
    documents = retriever.embed_documents(test.documents(), test.num_documents)
    without_texts = (document._replace(text=None) for document in documents)
    found = retriever.search(queries, without_texts, _DEEP + 1)
    rows = [
        ranking_scores(query, [hit.line for hit in hits])
        for query, hits in zip(test.queries, found, strict=True)
    ]
    means = {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}
    return means | {"queries": len(rows), "documents": test.num_documents}


def ranking_scores(query: Query, lines: Sequence[int]) -> dict[str, float]:
    """As trec_eval has them. A document is relevant if its gain is above 0."""
    gains = [max(query.gains.get(line, 0), 0) for line in lines if line != query.own_line]
    ideal = sorted((gain for gain in query.gains.values() if gain > 0), reverse=True)
    ranks = np.flatnonzero(gains[:_DEEP]) + 1
    if not len(ranks):
        return {"ndcg_at_10": 0.0, "recall_at_100": 0.0, "mrr_at_10": 0.0}
    return {
        "ndcg_at_10": _discounted_gain(gains[:_TOP]) / _discounted_gain(ideal[:_TOP]),
        "recall_at_100": len(ranks) / len(ideal),
        "mrr_at_10": 1 / int(ranks[0]) if ranks[0] <= _TOP else 0.0,
    }


def _discounted_gain(gains: Sequence[float]) -> float:
    return float(np.sum(gains / np.log2(2 + np.arange(len(gains)))))


def can_fit_threshold(pairs: Sequence[UsePair]) -> bool:
    return len(pairs) >= _FOLDS and len({pair.is_same_sense for pair in pairs}) == 2


def use_test(pairs: Sequence[UsePair], train: Sequence[UsePair] = (), layer: int = -1) -> TextTest:
    """The threshold is fitted on `train`, or else for each tenth of the pairs on the others."""
    if not can_fit_threshold(train or pairs):
        raise InputError(
            f"Fitting a threshold takes at least {_FOLDS} pairs of uses: some with the same sense,"
            " and some without."
        )
    return TextTest(functools.partial(_use_scores, pairs, train, layer), ("accuracy",))


def _use_scores(
    pairs: Sequence[UsePair], train: Sequence[UsePair], layer: int, model: Model
) -> dict[str, Any]:
    cosines, labels = _cosines_of_uses(pairs, model, layer)
    if train:
        threshold = best_threshold(*_cosines_of_uses(train, model, layer))
        thresholds = np.full(len(pairs), threshold)
    else:
        threshold = best_threshold(cosines, labels)
        folds = np.arange(len(pairs)) % _FOLDS
        thresholds = np.empty(len(pairs))
        for fold in range(_FOLDS):
            is_own = folds == fold
            thresholds[is_own] = best_threshold(cosines[~is_own], labels[~is_own])
    accuracy = float(np.mean((cosines > thresholds) == labels))
    return {"accuracy": accuracy, "threshold": threshold, "pairs": len(pairs)}


def _cosines_of_uses(pairs: Sequence[UsePair], model: Model, layer: int) -> tuple[Cosines, Labels]:
    uses = list(itertools.chain.from_iterable((pair.first, pair.second) for pair in pairs))
    table, spans = [{"text": use.text} for use in uses], [use.span for use in uses]
    vectors = model.embed_spans(table, spans, layer=layer, progress=len(uses) > _QUIET_TEXTS)
    units = unit_length(vectors)
    cosines = (units[0::2] * units[1::2]).sum(axis=1, dtype=np.float64)
    return cosines, np.array([pair.is_same_sense for pair in pairs])


def best_threshold(cosines: Cosines, labels: Labels) -> float:
    """The cosine above which to answer "the same sense", to be right most often."""
    values, groups = np.unique(cosines, return_inverse=True)
    midpoints = (values[:-1] + values[1:]) / 2
    thresholds = [values[0] - 0.01, *midpoints, values[-1] + 0.01]
    gained_by_passing = np.bincount(groups, np.where(labels, -1, 1))
    return float(thresholds[np.cumulative_sum(gained_by_passing, include_initial=True).argmax()])
