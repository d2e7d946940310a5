"""Pruning, against the plain loops that define it."""

import jax
import numpy as np
import pytest

from jaxemb.models.heads import span_pruning
from jaxemb.models.heads.span_pruning import (
    IMPOSSIBLE,
    best_antecedents,
    best_spans,
    distance_bucket,
)

WORDS, WIDTHS, ROOM = 40, 7, 80
_best_spans = jax.jit(best_spans, static_argnums=2)


def one_by_one(scores, wanted):
    spans = [(i, i + w) for i, w in np.ndindex(scores.shape) if scores[i, w] > IMPOSSIBLE]
    taken = []
    for first, last in sorted(spans, key=lambda span: -scores[span[0], span[1] - span[0]]):
        if not any(i < first <= j < last or first < i <= last < j for i, j in taken):
            taken.append((first, last))
    return sorted(taken[:wanted])


@pytest.mark.parametrize("seed", range(12))
def test_the_kept_spans_are_those_of_a_greedy_choice(seed):
    random = np.random.default_rng(seed)
    scores = random.normal(size=(WORDS, WIDTHS)).astype(np.float32)
    if seed % 2:
        scores = scores.round()  # many ties
    scores[np.arange(WORDS)[:, None] + np.arange(WIDTHS) >= WORDS - seed] = IMPOSSIBLE
    for wanted in (1, 16, ROOM):
        firsts, lasts, is_kept = map(np.asarray, _best_spans(scores, wanted, ROOM))
        assert list(zip(firsts[is_kept], lasts[is_kept], strict=True)) == one_by_one(scores, wanted)


def test_scores_that_have_diverged_end_the_search():
    scores = np.full((WORDS, WIDTHS), np.nan, np.float32)
    assert not _best_spans(scores, 16, ROOM)[2].any()


def test_distances_fall_in_the_papers_buckets():
    distances = np.array([0, 1, 2, 3, 4, 5, 7, 8, 15, 16, 31, 32, 63, 64, 9999])
    assert distance_bucket(distances).tolist() == [0, 1, 2, 3, 4, 5, 5, 6, 6, 7, 7, 8, 8, 9, 9]


def test_antecedents_sought_in_blocks_are_those_of_the_whole_matrix(monkeypatch):
    monkeypatch.setattr(span_pruning, "_BLOCK", 8)
    monkeypatch.setattr(span_pruning, "MAX_DISTANCE", 20)
    random = np.random.default_rng(0)
    queries, keys = random.normal(size=(2, 53, 4)).astype(np.float32)
    priors, by_distance = (random.normal(size=n).astype(np.float32) for n in (53, 10))
    found = jax.jit(best_antecedents, static_argnums=4)(queries, keys, priors, by_distance, 5)
    chosen, are_real = map(np.asarray, found)
    distances = np.arange(53)[:, None] - np.arange(53)
    whole = queries @ keys.T + priors + by_distance[distance_bucket(distances)]
    for span, scores in enumerate(whole):
        expected = sorted(range(max(span - 20, 0), span), key=lambda j: -scores[j])[:5]
        assert chosen[span][are_real[span]].tolist() == expected
