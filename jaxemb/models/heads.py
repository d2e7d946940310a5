"""The small layers that pre-training and tasks put on top of a model."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxemb.layers.basic import ACTIVATIONS, Dense, LayerNorm, bert_init, einsum
from jaxemb.layers.dropout import dropout
from jaxemb.models.encoder import EncoderConfig

_SPAN_PLACES, _SPAN_PLACE_WIDTH = 32, 200


def tied_logits(x: Array, table: Array, dtype: Any) -> Array:
    operands = x.astype(dtype), table.astype(dtype)
    return einsum("...w,vw->...v", *operands, preferred_element_type=jnp.float32)


class Pooler(nn.Module):
    """A vector for a whole text, from that of its first piece."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, states: Float[Array, "batch length width"]) -> Float[Array, "batch width"]:
        dense = Dense(states.shape[-1], dtype=self.dtype, kernel_init=bert_init, name="dense")
        return jnp.tanh(dense(states[:, 0]))


class PairHead(nn.Module):
    """Whether the second text of a pair follows the first (0) or not (1)."""

    @nn.compact
    def __call__(self, pooled: Float[Array, "batch width"]) -> Float[Array, "batch 2"]:
        return Dense(2, kernel_init=bert_init, name="dense")(pooled)


class MaskedWordHead(nn.Module):
    """Scores for every piece, through the encoder's own embedding table."""

    config: EncoderConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, states: Float[Array, "... width"], table: Float[Array, "pieces width"]
    ) -> Float[Array, "... pieces"]:
        x = Dense(table.shape[1], dtype=self.dtype, kernel_init=bert_init, name="dense")(states)
        x = LayerNorm(self.config.norm_epsilon, name="norm")(ACTIVATIONS[self.config.activation](x))
        bias = self.param("bias", nn.initializers.zeros, (len(table),))
        return tied_logits(x, table, self.dtype) + bias


class SpanBoundaryHead(nn.Module):
    """SpanBERT's scores for a hidden piece, from just the two states that flank its span."""

    config: EncoderConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        flanks: Float[Array, "... two_widths"],
        offsets: Int[Array, "..."],
        table: Float[Array, "pieces width"],
    ) -> Float[Array, "... pieces"]:
        config = self.config
        places = nn.Embed(_SPAN_PLACES, _SPAN_PLACE_WIDTH, embedding_init=bert_init, name="places")
        x = jnp.concatenate([flanks, places(jnp.minimum(offsets, _SPAN_PLACES - 1))], axis=-1)
        x = Dense(config.width, dtype=self.dtype, kernel_init=bert_init, name="dense")(x)
        x = LayerNorm(config.norm_epsilon, name="norm")(ACTIVATIONS[config.activation](x))
        return MaskedWordHead(config, self.dtype, name="predict")(x, table)


class ReplacedHead(nn.Module):
    """ELECTRA's score, for each piece, that it was replaced."""

    config: EncoderConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, states: Float[Array, "... width"]) -> Float[Array, "..."]:
        x = Dense(self.config.width, dtype=self.dtype, kernel_init=bert_init, name="dense")(states)
        x = ACTIVATIONS[self.config.activation](x)
        return Dense(1, kernel_init=bert_init, name="score")(x)[..., 0]


class TaskHead(nn.Module):
    """A task's scores at each place. With an `activation`, a hidden layer comes first."""

    outputs: int
    activation: str | None = None
    bias: bool = True
    dropout: float = 0.0
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self, x: Float[Array, "... width"], deterministic: bool = True
    ) -> Float[Array, "... outputs"]:
        if self.activation:
            hidden = Dense(x.shape[-1], dtype=self.dtype, kernel_init=bert_init, name="hidden")
            x = ACTIVATIONS[self.activation](hidden(x))
        x = dropout(self, x.astype(jnp.float32), self.dropout, deterministic)
        return Dense(self.outputs, self.bias, kernel_init=bert_init, name="output")(x)


class WordSoftmax(nn.Module):
    """ELMo's scores for the next word, over the whole vocabulary or a part of it."""

    vocab_size: int
    width: int
    dtype: Any = jnp.float32

    def setup(self) -> None:
        shape = (self.vocab_size, self.width)
        self.embedding = self.param("embedding", nn.initializers.normal(self.width**-0.5), shape)
        self.bias = self.param("bias", nn.initializers.zeros, (self.vocab_size,))

    def __call__(
        self, states: Float[Array, "... width"], words: Int[Array, "words"] | slice = slice(None)
    ) -> Float[Array, "... words"]:
        return tied_logits(states, self.embedding[words], self.dtype) + self.bias[words]

    def score(
        self, states: Float[Array, "... width"], words: Int[Array, "..."]
    ) -> Float[Array, "..."]:
        """Each state's score for one word of its own."""
        return (states * self.embedding[words]).sum(axis=-1) + self.bias[words]
