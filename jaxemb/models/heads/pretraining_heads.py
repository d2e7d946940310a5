"""The small layers that pre-training puts on top of a model."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxemb.layers.basic import ACTIVATIONS, apply, bert_init, layer_norm
from jaxemb.layers.dense import Dense, einsum
from jaxemb.layers.execution import Layout
from jaxemb.models.architecture import Head, Params
from jaxemb.models.model_config import HeadStyle, Traits

_SPAN_POSITIONS = 32
_SPAN_POSITION_WIDTH = 200


def tied_logits(x: Array, table: Array, dtype: DTypeLike, layout: Layout = Layout()) -> Array:
    logits = einsum("...w,vw->...v", x.astype(dtype), table.astype(dtype), jnp.float32)
    return layout.shard_batch(logits)


def logits_for_loss(x: Array, table: Array, dtype: DTypeLike, layout: Layout) -> Array:
    """A GPU stores these in `dtype`, since reading them takes it as long as their matmuls."""
    if not layout.is_for("gpu"):
        return tied_logits(x, table, dtype, layout)
    logits = einsum("...w,vw->...v", x.astype(dtype), table.astype(dtype))
    return layout.shard_batch(logits).astype(jnp.float32)


def _transform(x: Array, width: int, style: HeadStyle, dtype: DTypeLike, layout: Layout) -> Array:
    x = layout.shard_batch(x)
    x = Dense(width, style.biases, dtype, bert_init, layout=layout, name="dense")(x)
    norm = layer_norm(style.norm_epsilon, style.biases, name="norm")
    return layout.shard_batch(norm(ACTIVATIONS[style.activation](x)))


def piece_table(params: Params) -> Float[Array, "pieces width"]:
    return params["model"]["embeddings"]["pieces"]["embedding"]


def output_table(params: Params) -> Float[Array, "pieces width"]:
    """What a causal or plain output layer scores through: the embeddings, or its own table."""
    own = params["heads"].get("next_piece")
    return own["embedding"] if own else piece_table(params)


class Pooler(nn.Module):
    """A vector for a whole text, from that of its first piece."""

    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(self, states: Float[Array, "batch length width"]) -> Float[Array, "batch width"]:
        width = states.shape[-1]
        dense = Dense(width, True, self.dtype, bert_init, layout=self.layout, name="dense")
        return jnp.tanh(dense(self.layout.shard_batch(states[:, 0])))


class PairHead(nn.Module):
    """Whether the second text of a pair follows the first (0) or not (1)."""

    @nn.compact
    def __call__(self, pooled: Float[Array, "batch width"]) -> Float[Array, "batch 2"]:
        return Dense(2, kernel_init=bert_init, name="dense")(pooled)


class MaskedWordHead(nn.Module):
    """Scores for every piece, through the encoder's own embedding table."""

    style: HeadStyle
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(
        self, states: Float[Array, "... width"], table: Float[Array, "pieces width"]
    ) -> Float[Array, "... pieces"]:
        x = _transform(states, table.shape[1], self.style, self.dtype, self.layout)
        bias = self.param("bias", nn.initializers.zeros, (len(table),))
        return logits_for_loss(x, table, self.dtype, self.layout) + bias


def output_heads(traits: Traits) -> list[str]:
    """The heads through which a subword model scores pieces. Its embeddings may do alone."""
    if not (traits.causal or traits.plain_output):
        return ["masked_word"]
    return [] if traits.tied_output else ["next_piece"]


def masked_word_logits(
    traits: Traits, params: Params, states: Array, dtype: DTypeLike, layout: Layout
) -> Array:
    if traits.plain_output:
        return logits_for_loss(states, output_table(params), dtype, layout)
    head = MaskedWordHead(traits.head_style, dtype, layout)
    return apply(head, params["heads"]["masked_word"], states, piece_table(params))


class MaskedWordFeatures(nn.Module):
    """What `MaskedWordHead` multiplies the table by, from the same parameters."""

    style: HeadStyle
    table_width: int

    @nn.compact
    def __call__(self, states: Float[Array, "... width"]) -> Float[Array, "... table_width"]:
        return _transform(states, self.table_width, self.style, jnp.float32, Layout())


class TiedHead(nn.Module):
    """Scores straight through the table of embeddings, with a bias: XLNet's and the AWD-LSTM's."""

    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(
        self, states: Float[Array, "... width"], table: Float[Array, "pieces width"]
    ) -> Float[Array, "... pieces"]:
        bias = self.param("bias", nn.initializers.zeros, (len(table),))
        return tied_logits(states, table, self.dtype, self.layout) + bias


class SpanBoundaryHead(nn.Module):
    """SpanBERT's scores for a masked piece, from just the two states that flank its span."""

    style: HeadStyle
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(
        self,
        flanks: Float[Array, "... two_widths"],
        offsets: Int[Array, "..."],
        table: Float[Array, "pieces width"],
    ) -> Float[Array, "... pieces"]:
        embed = nn.Embed(
            _SPAN_POSITIONS, _SPAN_POSITION_WIDTH, embedding_init=bert_init, name="places"
        )
        x = jnp.concatenate([flanks, embed(jnp.minimum(offsets, _SPAN_POSITIONS - 1))], axis=-1)
        x = _transform(x, flanks.shape[-1] // 2, self.style, self.dtype, self.layout)
        return MaskedWordHead(self.style, self.dtype, self.layout, name="predict")(x, table)


class ReplacedHead(nn.Module):
    """ELECTRA's score, for each piece, that it was replaced."""

    style: HeadStyle
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(self, states: Float[Array, "... width"]) -> Float[Array, "..."]:
        width = states.shape[-1]
        x = Dense(width, True, self.dtype, bert_init, layout=self.layout, name="dense")(states)
        x = ACTIVATIONS[self.style.activation](x)
        return Dense(1, kernel_init=bert_init, name="score")(x)[..., 0]


class WordSoftmax(nn.Module):
    """ELMo's scores for the next word."""

    vocab_size: int
    width: int
    dtype: DTypeLike = jnp.float32

    def setup(self) -> None:
        shape = (self.vocab_size, self.width)
        self.embedding = self.param("embedding", nn.initializers.normal(self.width**-0.5), shape)
        self.bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,))

    def __call__(self, states: Float[Array, "... width"]) -> Float[Array, "... words"]:
        return tied_logits(states, self.embedding, self.dtype) + self.bias


def _states(traits: Traits) -> Array:
    return jnp.zeros((1, 1, traits.dim))


def _table(traits: Traits) -> Array:
    return jnp.zeros((traits.vocab_size or 0, traits.table_width or traits.dim))


def _ids() -> Array:
    return jnp.zeros((1, 1), jnp.int32)


def context_table(traits: Traits, vocab_size: int) -> tuple[nn.Module, tuple[Array, ...]]:
    """word2vec's second table: a vector for each word as another's neighbour."""
    rows = traits.vocab_size or vocab_size
    return nn.Embed(rows, traits.dim, embedding_init=nn.initializers.zeros), (_ids(),)


def tied_head(traits: Traits, _vocab_size: int) -> tuple[nn.Module, tuple[Array, ...]]:
    table = _table(traits)
    return TiedHead(), (table[:1], table)


PIECE_HEADS: dict[str, Head] = {
    "pooler": lambda traits, _: (Pooler(), (_states(traits),)),
    "pair": lambda traits, _: (PairHead(), (_states(traits)[0],)),
    "masked_word": lambda traits, _: (
        MaskedWordHead(traits.head_style),
        (_states(traits), _table(traits)),
    ),
    "span_boundary": lambda traits, _: (
        SpanBoundaryHead(traits.head_style),
        (jnp.tile(_states(traits), 2), _ids(), _table(traits)),
    ),
    "replaced": lambda traits, _: (ReplacedHead(traits.head_style), (_states(traits),)),
    "next_piece": lambda traits, _: (
        nn.Embed(len(_table(traits)), traits.dim, embedding_init=bert_init),
        (_ids(),),
    ),
}
"""The heads of any subword architecture."""
