"""MUC, B³ and CEAF-e, as the CoNLL-2012 reference scorer computes them."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from jaxemb.tasks.metrics.scores import Rates, Scores, ratio

Entities = Sequence[Collection[Hashable]]
"""A document's clusters of mentions. No mention is in two."""
_METRICS = ("muc", "b_cubed", "ceaf_e")


def cluster_rates(documents: Iterable[tuple[Entities, Entities]]) -> dict[str, Rates]:
    """From each document's predicted and right entities. Counts are pooled over the documents.

    Besides the three metrics there is `mentions`, which asks only whether a span was found.
    """
    counts = sum((_counts(*document) for document in documents), np.zeros((4, 2, 2)))
    found = {}
    for name, fractions in zip((*_METRICS, "mentions"), counts.tolist(), strict=True):
        precision, recall = (ratio(*fraction) for fraction in fractions)
        f1 = ratio(2 * precision * recall, precision + recall)
        found[name] = {"precision": precision, "recall": recall, "f1": f1}
    return found


def coreference_scores(predicted: Sequence[Entities], gold: Sequence[Entities]) -> Scores:
    """Each score twice, under names that say whether entities with one mention count."""
    overall: Rates = {}
    details: dict[str, Rates] = {}
    for suffix, min_size in (("with_singletons", 1), ("without_singletons", 2)):
        rates = cluster_rates(
            (_at_least(min_size, found), _at_least(min_size, wanted))
            for found, wanted in zip(predicted, gold, strict=True)
        )
        overall[f"mean_f1_{suffix}"] = sum(rates[name]["f1"] for name in _METRICS) / len(_METRICS)
        overall |= {f"{name}_f1_{suffix}": rates[name]["f1"] for name in _METRICS}
        details |= {f"{name}_{suffix}": row for name, row in rates.items()}
    return Scores(overall, metrics=details)


def _at_least(size: int, entities: Entities) -> Entities:
    return [entity for entity in entities if len(entity) >= size]


def _counts(predicted: Entities, gold: Entities) -> np.ndarray:
    """For each metric, the numerator and the denominator of precision, and those of recall."""
    owners = {mention: number for number, entity in enumerate(gold) for mention in entity}
    overlaps = Counter(
        (number, owners[mention])
        for number, entity in enumerate(predicted)
        for mention in entity
        if mention in owners
    )
    pairs = np.array(list(overlaps), int).reshape(-1, 2).T
    shared = np.array(list(overlaps.values()), float)
    sizes = [np.array(list(map(len, side)), float) for side in (predicted, gold)]
    aligned = _best_alignment(pairs, 2 * shared / (sizes[0][pairs[0]] + sizes[1][pairs[1]]))
    by_side = [
        [
            ((shared - 1).sum(), (own - 1).sum()),  # MUC counts links.
            ((shared**2 / own[numbers]).sum(), own.sum()),  # B³ averages over mentions.
            (aligned, len(own)),  # CEAF-e averages over entities.
            (shared.sum(), own.sum()),
        ]
        for own, numbers in zip(sizes, pairs, strict=True)
    ]
    return np.array(by_side).swapaxes(0, 1)


def _best_alignment(pairs: np.ndarray, similarities: np.ndarray) -> float:
    """The greatest total similarity, when each entity is paired with at most one other."""
    if not len(similarities):
        return 0.0
    # The solver must match every row and takes 0 for no edge. So each row also gets a column of
    # its own, which stands for staying unpaired, and 1 is added to every weight.
    weights = sparse.coo_array((similarities + 1, tuple(pairs.astype(np.int32))))
    weights = sparse.hstack([weights, sparse.eye_array(weights.shape[0])], format="csr")
    rows, columns = min_weight_full_bipartite_matching(weights, maximize=True)
    return float((weights[rows, columns] - 1).sum())
