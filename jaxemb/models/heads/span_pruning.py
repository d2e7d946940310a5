"""Choosing a document's likeliest spans, and each one's likeliest antecedents, in linear memory.

Each function takes one document. Scores of spans are a table in which `[i, w]` is the span from
word `i` to word `i + w`.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.dense import einsum

IMPOSSIBLE = -1e30
"""The score of a span or a link that cannot be."""
DISTANCE_BUCKETS = 10
MAX_DISTANCE = 4096
"""How many kept spans back an antecedent may be. A limit keeps the time linear too."""
_BLOCK = 256  # So many spans' antecedents are sought at once.

SpanScores = Float[Array, "words widths"]


def distance_bucket(distance: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """0, 1, 2, 3, 4, 5-7, 8-15, 16-31, 32-63, and 64 or more."""
    return (distance[..., None] >= jnp.array([1, 2, 3, 4, 5, 8, 16, 32, 64])).sum(axis=-1)


def _shifted(table: SpanScores, sign: int) -> SpanScores:
    """With -1, a table by first word becomes one by last word. With 1, it is turned back."""
    words, widths = table.shape
    rows = jnp.arange(words)[:, None] + sign * jnp.arange(widths)
    moved = jnp.take_along_axis(table, rows.clip(0, words - 1), axis=0)
    return jnp.where((rows >= 0) & (rows < words), moved, IMPOSSIBLE)


def _best_narrower(table: SpanScores) -> SpanScores:
    before = jnp.pad(table[:, :-1], ((0, 0), (1, 0)), constant_values=IMPOSSIBLE)
    return jax.lax.associative_scan(jnp.maximum, before, axis=1)


def _best_wider(table: SpanScores) -> SpanScores:
    return _best_narrower(table[:, ::-1])[:, ::-1]


def _best_crossing(scores: SpanScores) -> tuple[SpanScores, SpanScores]:
    """For each span, the best of those that cross its start, and of those that cross its end.

    Those that cross its end are wider than one of its proper suffixes, and start where that does.
    """
    earlier = _best_narrower(_shifted(_best_wider(_shifted(scores, -1)), 1))
    later = _shifted(_best_narrower(_shifted(_best_wider(scores), -1)), 1)
    return earlier, later


def _without_crossing(scores: SpanScores, wanted: Int[Array, ""]) -> SpanScores:
    """The scores of the spans that a greedy choice takes: at least the `wanted` best of them.

    Taking spans one by one would need a step for each. Here each round takes every span that
    beats all the undecided ones that cross it, which gives the same spans in a few rounds.
    """
    taken = -IMPOSSIBLE  # This marks a span in the table, and beats every score.

    def is_undecided(table: SpanScores) -> Bool[Array, "words widths"]:
        return jnp.abs(table) < taken

    def is_unfinished(table: SpanScores) -> Bool[Array, ""]:
        best_left = jnp.where(is_undecided(table), table, IMPOSSIBLE).max()
        settled = jnp.sum((table == taken) & (scores > best_left))
        return (best_left > IMPOSSIBLE) & (settled < wanted)

    def decide(table: SpanScores) -> SpanScores:
        earlier, later = _best_crossing(table)
        wins = (table > earlier) & (table >= later)  # A tie goes to the earlier start.
        loses = jnp.maximum(earlier, later) == taken
        decided = jnp.select([loses, wins], [IMPOSSIBLE, taken], table)
        return jnp.where(is_undecided(table), decided, table)

    # A NaN would never win or lose.
    table = jnp.where(is_undecided(scores), scores, IMPOSSIBLE)
    table = jax.lax.while_loop(is_unfinished, decide, table)
    return jnp.where(table == taken, scores, IMPOSSIBLE)


def best_spans(
    scores: SpanScores, wanted: Int[Array, ""], slots: int
) -> tuple[Int[Array, "slots"], Int[Array, "slots"], Bool[Array, "slots"]]:
    """The first and last words of the `wanted` best spans that do not cross. They may nest.

    They come in order of first word and then of last. The third array says which slots are filled.
    """
    best, indices = jax.lax.top_k(_without_crossing(scores, wanted).ravel(), slots)
    is_kept = (best > IMPOSSIBLE) & (jnp.arange(slots) < wanted)
    indices = jnp.sort(jnp.where(is_kept, indices, scores.size))
    is_kept = indices < scores.size
    firsts, widths = jnp.divmod(jnp.where(is_kept, indices, 0), scores.shape[1])
    return firsts, firsts + widths, is_kept


def best_antecedents(
    queries: Float[Array, "spans width"],
    keys: Float[Array, "spans width"],
    priors: Float[Array, "spans"],
    by_distance: Float[Array, "buckets"],
    count: int,
) -> tuple[Int[Array, "spans count"], Bool[Array, "spans count"]]:
    """For each span `i`, the earlier spans `j` with the highest coarse scores, and which are real.

    A coarse score is `queries[i] @ keys[j] + priors[j] + by_distance[distance_bucket(i - j)]`.
    """
    spans = len(keys)
    block = min(_BLOCK, spans)
    window = min(MAX_DISTANCE + _BLOCK, spans)

    def of_block(own: Int[Array, "block"]) -> tuple[Array, Array]:
        others = jnp.clip(own[0] - MAX_DISTANCE, 0, spans - window) + jnp.arange(window)
        distances = own[:, None] - others
        scores = einsum("iw,jw->ij", queries[own], keys[others]) + priors[others]
        scores += by_distance[distance_bucket(distances)]
        scores = jnp.where((distances > 0) & (distances <= MAX_DISTANCE), scores, IMPOSSIBLE)
        best, chosen = jax.lax.top_k(scores, count)
        return others[chosen], best > IMPOSSIBLE

    blocks = jnp.arange(math.ceil(spans / block) * block).clip(max=spans - 1).reshape(-1, block)
    chosen, are_real = jax.lax.map(of_block, blocks)
    return chosen.reshape(-1, count)[:spans], are_real.reshape(-1, count)[:spans]
