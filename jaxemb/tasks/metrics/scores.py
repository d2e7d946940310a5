"""The official scores of the tasks. Rates run from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

Rates = dict[str, float]
Entities = Sequence[Collection[Hashable]]
"""A document's clusters of mentions. No mention is in two."""

_MAX_DENSE_LABELS = 200
_CLUSTER_METRICS = ("muc", "b_cubed", "ceaf_e")
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_LETTER = regex.compile(rf"[{_UNSPACED}]")
_CHARACTER_OR_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_PUNCTUATION = regex.compile(rf"[\p{{P}}{regex.escape(string.punctuation)}]")


class Scores(NamedTuple):
    overall: Rates
    classes: dict[str, Rates] | None = None
    """For each label: its precision, recall and F1, and how often it is the right one."""
    metrics: dict[str, Rates] | None = None
    """Where the overall scores are several kinds of F1: the precision and recall of each."""
    confusion: dict[str, dict[str, int]] | None = None
    """For each right label, how often each label was predicted."""


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def f_score(right: float, predicted: float, gold: float) -> Rates:
    return {
        "precision": ratio(right, predicted),
        "recall": ratio(right, gold),
        "f1": ratio(2 * right, predicted + gold),
    }


def micro_scores(
    right: Counter[str], predicted: Counter[str], gold: Counter[str]
) -> tuple[Rates, dict[str, Rates]]:
    """From counts by label: the micro-averaged precision, recall and F1, and each label's own."""
    classes = {
        label: {**f_score(right[label], predicted[label], gold[label]), "support": gold[label]}
        for label in sorted(predicted | gold)
    }
    return f_score(right.total(), predicted.total(), gold.total()), classes


def classification_scores(predicted: Sequence[str], gold: Sequence[str]) -> Scores:
    right = Counter(label for label, truth in zip(predicted, gold, strict=True) if label == truth)
    guesses, truths, count = Counter(predicted), Counter(gold), len(gold)
    _, classes = micro_scores(right, guesses, truths)
    covariance = right.total() * count - sum(guesses[label] * truths[label] for label in truths)
    variances = [count**2 - sum(n * n for n in counts.values()) for counts in (guesses, truths)]
    overall = {
        "accuracy": ratio(right.total(), count),
        "macro_f1": ratio(sum(row["f1"] for row in classes.values()), len(classes)),
        "matthews": ratio(covariance, (variances[0] * variances[1]) ** 0.5),
    }
    return Scores(overall, classes)


def confusion_matrix(
    predicted: Sequence[str], gold: Sequence[str], labels: Sequence[str]
) -> dict[str, dict[str, int]]:
    """With many labels, the counts of zero are left out, since they would be most of it."""
    counts = Counter(zip(gold, predicted, strict=True))
    columns = labels if len(labels) <= _MAX_DENSE_LABELS else ()
    matrix = {truth: dict.fromkeys(columns, 0) for truth in labels}
    for (truth, guess), count in counts.items():
        matrix[truth][guess] = count
    return matrix


def regression_scores(predicted: Sequence[float], gold: Sequence[float]) -> Rates:
    """A correlation with a constant is undefined, and counts as 0."""
    from scipy import stats  # It takes a second to import.

    guesses, truths = np.array(predicted, np.float64), np.array(gold, np.float64)
    both_vary = np.ptp(guesses) and np.ptp(truths)
    return {
        "pearson": float(stats.pearsonr(guesses, truths).statistic) if both_vary else 0.0,
        "spearman": float(stats.spearmanr(guesses, truths).statistic) if both_vary else 0.0,
        "mean_squared_error": float(np.mean((guesses - truths) ** 2)),
    }


def _answer_words(answer: str) -> list[str]:
    """SQuAD's normal form: no case, no ASCII punctuation and no articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _answer_characters(answer: str) -> list[str]:
    """MLQA's normal form for Chinese: no case or punctuation, and each character as a word."""
    return _CHARACTER_OR_WORD.findall(_PUNCTUATION.sub("", answer.lower()))


def _is_unspaced(text: str) -> bool:
    """Whether a text is in a language without spaces, and does not just quote a name in one."""
    return len(_UNSPACED_LETTER.findall(text)) > len(text.split())


def _word_f1(words: list[str], truth: list[str]) -> float:
    shared = Counter(words) & Counter(truth)
    return f_score(shared.total(), len(words), len(truth))["f1"]


def answer_scores(
    predicted: Sequence[str], gold: Sequence[Sequence[str]], contexts: Sequence[str]
) -> Rates:
    """Each answer against its best reference, in its context's language. "" is no answer."""
    exact, overlap = [], []
    for answer, references, context in zip(predicted, gold, contexts, strict=True):
        split = _answer_characters if _is_unspaced(context) else _answer_words
        words = split(answer)
        truths = list(filter(None, map(split, references))) or [[]]
        exact.append(float(words in truths))
        overlap.append(max(exact[-1], *(_word_f1(words, truth) for truth in truths)))
    scores = {"exact_match": float(np.mean(exact)), "f1": float(np.mean(overlap))}
    answerable = np.array(list(map(bool, gold)))
    if answerable.any() and not answerable.all():
        scores["has_answer_f1"] = float(np.mean(overlap, where=answerable))
        scores["no_answer_f1"] = float(np.mean(overlap, where=~answerable))
    return scores


def cluster_rates(documents: Iterable[tuple[Entities, Entities]]) -> dict[str, Rates]:
    """MUC, B³ and CEAF-e as in the CoNLL-2012 scorer, and `mentions`: whether a span was found.

    A document is its predicted and its right entities. Counts are pooled over the documents.
    """
    counts = sum((_cluster_counts(*document) for document in documents), np.zeros((4, 2, 2)))
    found = {}
    for name, fractions in zip((*_CLUSTER_METRICS, "mentions"), counts.tolist(), strict=True):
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
        f1 = {f"{name}_f1_{suffix}": rates[name]["f1"] for name in _CLUSTER_METRICS}
        overall |= {f"mean_f1_{suffix}": sum(f1.values()) / len(f1), **f1}
        details |= {f"{name}_{suffix}": row for name, row in rates.items()}
    return Scores(overall, metrics=details)


def _at_least(size: int, entities: Entities) -> Entities:
    return [entity for entity in entities if len(entity) >= size]


def _cluster_counts(predicted: Entities, gold: Entities) -> np.ndarray:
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
