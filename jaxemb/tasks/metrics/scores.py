"""The official scores of the tasks. Rates run from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

Rates = dict[str, float]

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
