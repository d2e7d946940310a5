"""The coreference head of Lee, He and Zettlemoyer (2018): span ranking, pruned coarse to fine."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int
from pydantic import Field

from jaxemb.config import Config
from jaxemb.layers.basic import apply, bert_init, layer_norm
from jaxemb.layers.dense import Dense, einsum, small_lookup
from jaxemb.layers.dropout import drop, dropout, row_numbers
from jaxemb.layers.execution import map_blocks
from jaxemb.models.architecture import Ids, States
from jaxemb.models.heads.span_pruning import (
    DISTANCE_BUCKETS,
    IMPOSSIBLE,
    best_antecedents,
    best_spans,
    distance_bucket,
)

_SPAN_WIDTH = 256
_HIDDEN_WIDTH = 128
_HIDDEN_DROPOUT = 0.2
_LEAST_KEPT = 32  # A short text, such as "She told him her name", is mostly mentions.
# Each span has a vector for each of its words and candidates, which is too much for a whole book.
_BLOCK_SPANS = 2048
_MENTION_PRIOR = -5.0  # The log odds that a span is a mention, before training.


class SpanRankerConfig(Config):
    """No parameter's shape depends on these."""

    max_span_words: int = Field(default=30, ge=1, le=256)
    spans_per_word: float = Field(default=0.4, gt=0, le=1)
    antecedents: int = Field(default=50, ge=1, le=1024)
    rounds: int = Field(default=2, ge=1, le=8)


class Spans(NamedTuple):
    """Those that survive pruning, in the document's order. Both ends are inclusive."""

    firsts: Int[Array, "rows kept"]
    lasts: Int[Array, "rows kept"]
    is_kept: Bool[Array, "rows kept"]
    """False for the slots that are left over."""

    def pick(self, table: Array) -> Array:
        """Their entries in a table of shape (rows, words, widths)."""
        return jax.vmap(lambda row, i, j: row[i, j - i])(table, self.firsts, self.lasts)


class Ranking(NamedTuple):
    span_scores: Float[Array, "rows words widths"]
    """At `[i, w]`, the log odds that words `i` to `i + w` are a mention."""
    spans: Spans
    mention_scores: Float[Array, "rows kept"]
    antecedents: Int[Array, "rows kept antecedents"]
    """Each kept span's candidates, by their indices among the kept spans."""
    link_scores: Float[Array, "rows kept antecedents"]
    """Against 0 for having no antecedent."""


def take_by_row(values: Array, indices: Int[Array, "rows ..."]) -> Array:
    return jax.vmap(lambda row, chosen: row[chosen])(values, indices)


class SpanProjection(nn.Module):
    """A linear layer over a span's [first word; last word; attended words; width], by its terms.

    So each word is projected once, and not once for every span that it is in.
    """

    width: int
    max_words: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, words: States) -> tuple[States, States, States, Float[Array, "widths dim"]]:
        projected = Dense(3 * self.width, dtype=self.dtype, name="words")(words)
        first, last, inside = jnp.split(projected.astype(jnp.float32), 3, axis=-1)
        by_bucket = self.param("widths", bert_init, (DISTANCE_BUCKETS, self.width))
        return first, last, inside, by_bucket[distance_bucket(jnp.arange(self.max_words))]


class MentionScorer(nn.Module):
    """Scores every span that lies within one sentence."""

    max_words: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, words: States, attention: Float[Array, "rows words"], sentence_ids: Ids
    ) -> Float[Array, "rows words widths"]:
        parts = SpanProjection(_HIDDEN_WIDTH, self.max_words, self.dtype, name="hidden")
        first, last, inside, widths = parts(words)
        kernel = self.param("kernel", bert_init, (_HIDDEN_WIDTH,))
        bias = self.param("bias", nn.initializers.constant(_MENTION_PRIOR), ())
        padded = [
            jnp.pad(x, [(0, 0), (0, self.max_words), (0, 0)][: x.ndim])
            for x in (last, inside, attention, sentence_ids)
        ]

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def widen(running: tuple[Array, Array], width: Array) -> tuple[tuple[Array, Array], Array]:
            """Adds a word to every span, and to the softmax by which it attends to its words."""
            attended, log_total = running
            last, inside, attention, last_sentence = (
                jax.lax.dynamic_slice_in_dim(x, width, words.shape[1], axis=1) for x in padded
            )
            log_total = jnp.logaddexp(log_total, attention)
            attended += jnp.exp(attention - log_total)[..., None] * (inside - attended)
            hidden = nn.relu(first + last + attended + widths[width])
            scores = (hidden * kernel).sum(axis=-1) + bias
            is_span = (sentence_ids > 0) & (sentence_ids == last_sentence)
            return (attended, log_total), jnp.where(is_span, scores, IMPOSSIBLE)

        empty = jnp.zeros_like(inside), jnp.full_like(attention, IMPOSSIBLE)
        _, scores = jax.lax.scan(widen, empty, jnp.arange(self.max_words))
        return jnp.moveaxis(scores, 0, -1)


class SpanEncoder(nn.Module):
    """A vector for each kept span."""

    max_words: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, words: States, attention: Float[Array, "rows words"], spans: Spans
    ) -> Float[Array, "rows kept width"]:
        parts = SpanProjection(_SPAN_WIDTH, self.max_words, self.dtype, name="parts")
        first, last, inside, widths = parts(words)

        def attend(firsts: Array, lasts: Array) -> Array:
            positions = firsts[..., None] + jnp.arange(self.max_words)
            is_inside = positions <= lasts[..., None]
            positions = positions.clip(max=words.shape[1] - 1)
            logits = jnp.where(is_inside, take_by_row(attention, positions), IMPOSSIBLE)
            return (nn.softmax(logits)[..., None] * take_by_row(inside, positions)).sum(axis=2)

        attended = map_blocks(attend, _BLOCK_SPANS, spans.firsts, spans.lasts)
        ends = take_by_row(first, spans.firsts) + take_by_row(last, spans.lasts)
        width = small_lookup(widths, spans.lasts - spans.firsts, jnp.float32)
        return layer_norm(1e-5, True, name="norm")(ends + attended + width)


class CoarseScorer(nn.Module):
    """Picks each span's candidates by a bilinear score, which is cheap enough for every pair."""

    count: int

    @nn.compact
    def __call__(
        self, vectors: States, priors: Float[Array, "rows kept"], is_kept: Bool[Array, "rows kept"]
    ) -> tuple[Array, Array, Array]:
        """The candidates, their distances' buckets, and their scores."""
        queries = Dense(_SPAN_WIDTH, False, name="bilinear")(vectors) / _SPAN_WIDTH
        # Only candidates are learnt from, so the first ones must be likely: the nearest.
        by_distance = self.param("distances", lambda _: -0.3 * jnp.arange(DISTANCE_BUCKETS))
        choose = functools.partial(best_antecedents, count=min(self.count, vectors.shape[1]))
        inputs = jax.lax.stop_gradient((queries, vectors, priors, by_distance))
        chosen, is_real = jax.vmap(choose, (0, 0, 0, None))(*inputs)

        def bilinear(queries: Array, chosen: Array) -> Array:
            return (queries[:, :, None] * take_by_row(vectors, chosen)).sum(axis=-1)

        buckets = distance_bucket(jnp.arange(chosen.shape[1])[:, None] - chosen)
        scores = map_blocks(bilinear, _BLOCK_SPANS, queries, chosen)
        scores += priors[..., None] + take_by_row(priors, chosen) + by_distance[buckets]
        return chosen, buckets, jnp.where(is_real & is_kept[..., None], scores, IMPOSSIBLE)


class FineScorer(nn.Module):
    """A network over [span; antecedent; their elementwise product; distance]."""

    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, vectors: States, antecedents: Array, buckets: Array, deterministic: bool
    ) -> Float[Array, "rows kept antecedents"]:
        dense = functools.partial(Dense, _HIDDEN_WIDTH, dtype=self.dtype)
        shape = DISTANCE_BUCKETS, _HIDDEN_WIDTH
        distances = self.param("distances", nn.initializers.normal(0.5), shape)
        as_span = dense(name="span")(vectors)
        as_antecedent = dense(False, name="antecedent")(vectors)
        product = _as_function(dense(False, name="product"), _SPAN_WIDTH)
        output = _as_function(Dense(1, kernel_init=bert_init, name="output"), _HIDDEN_WIDTH)
        key = None if deterministic else self.make_rng("dropout")

        def score(own: Array, as_span: Array, chosen: Array, buckets: Array, links: Array) -> Array:
            hidden = nn.relu(
                as_span[:, :, None]
                + take_by_row(as_antecedent, chosen)
                + product(own[:, :, None] * take_by_row(vectors, chosen))
                + small_lookup(distances, buckets, self.dtype)
            )
            if key is not None:
                hidden = drop(hidden, _HIDDEN_DROPOUT, key, links)
            return output(hidden.astype(jnp.float32))[..., 0]

        links = row_numbers((*antecedents.shape, _HIDDEN_WIDTH))
        return map_blocks(score, _BLOCK_SPANS, vectors, as_span, antecedents, buckets, links)


def _as_function(layer: nn.Module, width: int) -> Callable[..., Array]:
    """A layer as a plain function of inputs of this width, since JAX's loops take no modules."""
    layer(jnp.zeros((1, width)))  # During initialization, this call makes the parameters.
    unbound, variables = layer.unbind()
    return functools.partial(apply, unbound, variables["params"])


class SpanRanker(nn.Module):
    """From the states of a document's words, a document a row. Padding has the sentence id 0."""

    config: SpanRankerConfig
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, words: States, sentence_ids: Ids, deterministic: bool = True) -> Ranking:
        config = self.config
        words = dropout(self, words.astype(jnp.float32), self.dropout, deterministic)
        attention = Dense(1, False, kernel_init=bert_init, name="attention")(words)[..., 0]
        scorer = MentionScorer(config.max_span_words, self.dtype, name="mentions")
        span_scores = scorer(words, attention, sentence_ids)
        spans = self._prune(span_scores, sentence_ids)
        mention_scores = jnp.where(spans.is_kept, spans.pick(span_scores), IMPOSSIBLE)
        encoder = SpanEncoder(config.max_span_words, self.dtype, name="spans")
        vectors = encoder(words, attention, spans)

        # The paper adds the two mentions' scores. These are trained as log odds, which grow without
        # bound for a sure mention, so a link takes their log probabilities.
        priors = nn.log_sigmoid(jnp.where(spans.is_kept, mention_scores, 0))
        coarse = CoarseScorer(config.antecedents, name="coarse")
        antecedents, buckets, coarse_scores = coarse(vectors, priors, spans.is_kept)
        fine = FineScorer(self.dtype, name="fine")
        gate = Dense(_SPAN_WIDTH, name="gate")
        link_scores = coarse_scores + fine(vectors, antecedents, buckets, deterministic)
        # The gate gets its parameters even if there is only one round.
        rounds = max(config.rounds, 2) if self.is_initializing() else config.rounds
        for _ in range(rounds - 1):
            expected = _expected_antecedents(vectors, antecedents, link_scores)
            share = nn.sigmoid(gate(jnp.concatenate([vectors, expected], axis=-1)))
            vectors = share * vectors + (1 - share) * expected
            link_scores = coarse_scores + fine(vectors, antecedents, buckets, deterministic)
        return Ranking(span_scores, spans, mention_scores, antecedents, link_scores)

    def _prune(self, scores: Float[Array, "rows words widths"], sentence_ids: Ids) -> Spans:
        share = self.config.spans_per_word
        slots = min(max(math.ceil(share * scores.shape[1]), _LEAST_KEPT), scores[0].size)
        wanted = (share * (sentence_ids > 0).sum(axis=1)).astype(jnp.int32).clip(_LEAST_KEPT)
        choose = functools.partial(best_spans, slots=slots)
        return Spans(*jax.vmap(choose)(jax.lax.stop_gradient(scores), wanted))


def with_no_antecedent(link_scores: Array) -> Array:
    """The scores, after a 0 for having no antecedent."""
    return jnp.pad(link_scores, ((0, 0), (0, 0), (1, 0)))


def _expected_antecedents(vectors: States, antecedents: Array, link_scores: Array) -> States:
    """The mean of each span's antecedents, in which the span itself stands for having none."""

    def weighted_sum(weights: Array, chosen: Array) -> Array:
        return einsum("rka,rkaw->rkw", weights, take_by_row(vectors, chosen))

    probabilities = nn.softmax(with_no_antecedent(link_scores))
    others = map_blocks(weighted_sum, _BLOCK_SPANS, probabilities[..., 1:], antecedents)
    return probabilities[..., :1] * vectors + others
