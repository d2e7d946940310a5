"""The Transformer encoder that every model of the BERT family is a configuration of."""

import functools
from typing import Any, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from pydantic import Field, model_validator

from jaxemb.errors import InputError
from jaxemb.layers.attention import Kernel, SelfAttention
from jaxemb.layers.basic import ACTIVATIONS, KEEP_PRODUCTS, Dense, LayerNorm, bert_init
from jaxemb.layers.dropout import dropout
from jaxemb.models.base import Depth, Dropout, ModelConfig, TableRows, Width

Ids = Int[Array, "batch length"]
States = Float[Array, "batch length width"]


class EncoderConfig(ModelConfig):
    """The defaults are BERT-base."""

    kind: Literal["encoder"] = "encoder"
    family: str = "bert"
    """The architecture that transformers knows it as, which an export keeps if it can."""
    vocab_size: TableRows = 30_522
    width: Width = 768
    num_layers: Depth = 12
    num_heads: Width = 12
    mlp_width: Width = 3072
    num_positions: TableRows = 512
    position_offset: int = Field(0, ge=0)
    """The row of the position table at which a text starts."""
    embedding_width: Width | None = None
    """If set, the tables are this wide, and a projection follows them."""
    shared_layers: bool = False
    causal: bool = False
    """A piece sees only those before it."""
    norm_first: bool = False
    """Normalise the input of each sublayer and the last output, rather than each sum."""
    num_types: int = Field(2, ge=0, le=1024)
    """Rows in the table that tells the texts of a pair apart. 0 for no such table."""
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"
    norm_epsilon: float = Field(1e-12, gt=0)
    dropout: Dropout = 0.1
    attention_dropout: Dropout = 0.1

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide a width of {self.width}")
        if self.max_length < 4:
            raise ValueError("num_positions leaves no room for a text")
        return self

    @property
    def max_length(self) -> int:
        """The most pieces in one segment, markers included."""
        return self.num_positions - self.position_offset

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width


class EncoderOutput(NamedTuple):
    last: States
    layers: Float[Array, "layers batch length width"]
    """The input layer, then each block's output."""


def positions_in_segments(segment_ids: Ids) -> Ids:
    """Count from 0 within each run of equal ids. Padding stays at 0."""
    index = jnp.arange(segment_ids.shape[1])
    begins = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    positions = index - jax.lax.cummax(jnp.where(begins, index, 0), axis=1)
    return jnp.where(segment_ids > 0, positions, 0)


class Embeddings(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(
        self, piece_ids: Ids, segment_ids: Ids, type_ids: Ids, deterministic: bool
    ) -> States:
        config = self.config
        table = functools.partial(nn.Embed, features=config.table_width, embedding_init=bert_init)
        x = table(config.vocab_size, name="pieces")(piece_ids)
        if config.num_types:
            x += table(config.num_types, name="types")(type_ids)
        positions = positions_in_segments(segment_ids) + config.position_offset
        x += table(config.num_positions, name="positions")(positions)
        if not config.norm_first:
            x = LayerNorm(config.norm_epsilon, name="norm")(x)
        return dropout(self, x, config.dropout, deterministic)


class Block(nn.Module):
    config: EncoderConfig
    dtype: Any
    attention_kernel: Kernel | None

    @nn.compact
    def __call__(self, x: States, segment_ids: Ids, deterministic: bool) -> tuple[States, States]:
        config = self.config
        dense = functools.partial(Dense, dtype=self.dtype, kernel_init=bert_init)

        def attend(x: States) -> States:
            settings = config.num_heads, config.attention_dropout, config.causal, self.dtype
            attention = SelfAttention(*settings, self.attention_kernel, name="attention")
            return attention(x, segment_ids, deterministic)

        def mlp(x: States) -> States:
            hidden = ACTIVATIONS[config.activation](dense(config.mlp_width, name="mlp_in")(x))
            return dense(config.width, name="mlp_out")(hidden)

        for sublayer, name in ((attend, "attention_norm"), (mlp, "mlp_norm")):
            norm = LayerNorm(config.norm_epsilon, name=name)
            change = sublayer(norm(x) if config.norm_first else x)
            x += dropout(self, change, config.dropout, deterministic)
            x = x if config.norm_first else norm(x)
        return x, x


class Encoder(nn.Module):
    """Piece ids to contextual vectors.

    `dtype` is that of the matrix products; parameters, norms and outputs stay float32.
    `remat` recomputes each block in the backward pass, to save memory.
    """

    config: EncoderConfig
    dtype: Any = jnp.float32
    remat: bool = False
    attention_kernel: Kernel | None = None

    def setup(self) -> None:
        config = self.config
        self.embeddings = Embeddings(config)
        if config.embedding_width:
            self.projection = Dense(config.width, kernel_init=bert_init)
        if config.norm_first:
            self.final_norm = LayerNorm(config.norm_epsilon)

        kept = None if self.remat else KEEP_PRODUCTS
        stack: Any = nn.scan(
            nn.remat(Block, prevent_cse=False, static_argnums=(3,), policy=kept),
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=nn.broadcast,
            length=1 if config.shared_layers else config.num_layers,
        )
        if config.shared_layers:  # a stack of one, run many times
            stack = nn.scan(
                stack,
                variable_broadcast="params",
                split_rngs={"params": False, "dropout": True},
                in_axes=nn.broadcast,
                length=config.num_layers,
            )
        self.layers = stack(config, self.dtype, self.attention_kernel)

    def __call__(
        self,
        piece_ids: Ids,
        segment_ids: Ids | None = None,
        type_ids: Ids | None = None,
        *,
        deterministic: bool = True,
    ) -> EncoderOutput:
        """A piece sees only the pieces of its own segment, and segment 0 is padding.

        So an attention mask of ones and zeros is a valid `segment_ids`, and ids 1, 2, 3...
        pack several texts into a row.
        """
        if segment_ids is None:
            if piece_ids.shape[1] > self.config.max_length:
                raise InputError(f"The model reads at most {self.config.max_length} pieces.")
            segment_ids = jnp.ones_like(piece_ids)
        first = self.embed(piece_ids, segment_ids, type_ids, deterministic)
        last, layers = self.transform(first, segment_ids, deterministic)
        last = self.finish(last)
        return EncoderOutput(last, jnp.concatenate([first[None], layers[:-1], last[None]]))

    def embed(
        self, piece_ids: Ids, segment_ids: Ids, type_ids: Ids | None, deterministic: bool
    ) -> States:
        type_ids = jnp.zeros_like(piece_ids) if type_ids is None else type_ids
        x = self.embeddings(piece_ids, segment_ids, type_ids, deterministic)
        return self.projection(x) if self.config.embedding_width else x

    def transform(self, x: States, segment_ids: Ids, deterministic: bool) -> EncoderOutput:
        last, layers = self.layers(x, segment_ids, deterministic)
        return EncoderOutput(last, layers.reshape(-1, *x.shape))

    def finish(self, x: States) -> States:
        return self.final_norm(x) if self.config.norm_first else x
