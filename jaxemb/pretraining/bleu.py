"""Corpus BLEU (Papineni et al., 2002) with one reference, from counts that add up over batches.

The counts are made on the devices, so that they are summed over hosts like any other metric.
"""

import functools
import math
import statistics
from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxemb.models.heads.decoder import Sentences
from jaxemb.training.loss import Score

_ORDERS = (1, 2, 3, 4)


def _equal_ngrams(one: Sentences, other: Sentences, n: int) -> Bool[Array, "batch ngrams ngrams"]:
    """Which n-grams of the one are the same as which of the other, in the same sentence."""
    words, ids = one
    other_words, other_ids = other
    equal = (words[:, :, None] == other_words[:, None]) & (ids[:, :, None] == other_ids[:, None])
    rows, columns = equal.shape[1] - n + 1, equal.shape[2] - n + 1
    shifted = (equal[:, at : at + rows, at : at + columns] for at in range(n))
    return functools.reduce(jnp.logical_and, shifted)


def bleu_counts(translations: Sentences, references: Sentences) -> dict[str, Score]:
    """A translation has the row and segment id of its reference. Rows are at least 4 long."""
    ids = translations.segment_ids
    counts = {"length_ratio": Score((ids > 0).sum(), (references.segment_ids > 0).sum())}
    for n in _ORDERS:
        is_ngram = (ids[:, n - 1 :] == ids[:, : ids.shape[1] - n + 1]) & (ids[:, n - 1 :] > 0)
        # An n-gram is right only as many times as the reference has it.
        used = jnp.tril(_equal_ngrams(translations, translations, n), -1).sum(axis=-1)
        is_right = used < _equal_ngrams(translations, references, n).sum(axis=-1)
        counts[f"precision_{n}"] = Score((is_ngram & is_right).sum(), is_ngram.sum())
    return counts


def bleu(means: Mapping[str, float]) -> float:
    """From 0 to 100, without smoothing, given the means of `bleu_counts` over a corpus."""
    precisions = [means[f"precision_{n}"] for n in _ORDERS]
    if not all(precisions):
        return 0.0
    brevity_penalty = math.exp(min(1 - 1 / means["length_ratio"], 0))
    return 100 * brevity_penalty * statistics.geometric_mean(precisions)
