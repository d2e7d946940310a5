"""XLNet: a Transformer with relative attention, a memory of earlier text, and two streams.

The content stream has a state for each piece, and is all that embedding and fine-tuning use. The
query stream has one for each target of pre-training, which knows its position but not its piece.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from pydantic import Field, PositiveInt, model_validator

from jaxemb.errors import ConfigError, InputError
from jaxemb.layers.basic import ACTIVATIONS, Numbers, bert_init, layer_norm
from jaxemb.layers.dense import Dense
from jaxemb.layers.dropout import dropout, shared_dropout
from jaxemb.layers.execution import Layout, Remat, rematerialized, scan_unroll
from jaxemb.layers.relative_attention import Relations, RelativeAttention, distance_sinusoids
from jaxemb.models.architecture import Architecture, Ids, Layers, ModelModule, Params, Stage, States
from jaxemb.models.growing import with_new_pieces
from jaxemb.models.heads.pretraining_heads import tied_head
from jaxemb.models.model_config import (
    NO_LIMIT,
    Depth,
    Dropout,
    ModelConfig,
    TableRows,
    Traits,
    Width,
)
from jaxemb.models.transformer.encoder_config import Activation

Targets = Int[Array, "batch targets"]


class XLNetConfig(ModelConfig):
    """The defaults are XLNet-base."""

    kind: Literal["xlnet"] = "xlnet"
    vocab_size: TableRows = 32_000
    width: Width = 768
    num_layers: Depth = 12
    num_heads: Width = 12
    mlp_width: Width = 3072
    num_positions: int = Field(512, ge=4, le=NO_LIMIT)
    """The most pieces that jaxemb gives it at once. No weight depends on this."""
    relative_reach: PositiveInt | None = None
    """A greater distance between two pieces counts as this one."""
    activation: Activation = "gelu"
    norm_epsilon: float = Field(1e-12, gt=0)
    dropout: Dropout = 0.1
    """Everywhere, attention's weights included."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.num_heads:
            raise ValueError(f"{self.num_heads} heads do not divide a width of {self.width}")
        if self.width % 2:
            raise ValueError("the width must be even, since distances are sines and cosines")
        return self

    def traits(self) -> Traits:
        return Traits(
            "xlnet",
            self.width,
            self.num_layers,
            self.num_positions,
            num_types=3,
            dropout=self.dropout,
            vocab_size=self.vocab_size,
            summary_last=True,
        )

    def flops_per_token(self, length: int, remembered: int = 0, targets: int = 0) -> float:
        """Six for each weight, and attention's three matmuls: content, distance and values."""
        keys = remembered + length
        width = self.width
        for_a_query = 12 * width * (width + self.mlp_width) + 18 * width * keys
        for_a_key = 12 * width**2
        return self.num_layers * ((length + targets) * for_a_query + keys * for_a_key) / length


class XLNetMemory(NamedTuple):
    """The pieces just before a row, which it attends to as pieces of type 0."""

    states: Float[Array, "batch layers remembered width"]
    """Each layer's input."""
    segment_ids: Int[Array, "batch remembered"]
    """A piece sees those of its own segment. 0 is padding."""

    @classmethod
    def empty(cls, config: XLNetConfig, rows: int, length: int) -> "XLNetMemory":
        states = jnp.zeros((rows, config.num_layers, length, config.width))
        return cls(states, jnp.zeros((rows, length), jnp.int32))

    def after(self, layers: Layers, segment_ids: Numbers) -> "XLNetMemory":
        """With an output's `layers` taken in, and as many of the oldest pieces forgotten."""
        inputs = jax.lax.stop_gradient(layers[:-1]).swapaxes(0, 1)
        new = segment_ids.shape[1]
        return XLNetMemory(
            jnp.concatenate([self.states, inputs], axis=2)[:, :, new:],
            jnp.concatenate([self.segment_ids, segment_ids], axis=1)[:, new:],
        )


class XLNetOutput(NamedTuple):
    last: States
    layers: Layers
    """The content stream: the input layer, then each block's output."""
    queries: Float[Array, "layers batch targets width"]
    """The same for the query stream."""


class Embeddings(nn.Module):
    config: XLNetConfig

    @nn.compact
    def __call__(self, pieces: Ids | States, targets: int, deterministic: bool) -> States:
        """The pieces' vectors, followed by one learned vector for each target."""
        config = self.config
        table = functools.partial(nn.Embed, features=config.width, embedding_init=bert_init)
        x = table(config.vocab_size, name="pieces")(pieces) if pieces.ndim == 2 else pieces
        queries = table(1, name="query")(jnp.zeros((len(x), targets), jnp.int32))
        return dropout(self, jnp.concatenate([x, queries], axis=1), config.dropout, deterministic)


class Block(nn.Module):
    """Both streams at once, since they share every weight."""

    config: XLNetConfig
    dtype: DTypeLike
    layout: Layout

    @nn.compact
    def __call__(
        self, x: States, memory: States, relations: Relations, deterministic: bool
    ) -> tuple[States, States]:
        config = self.config
        drop = functools.partial(dropout, self, rate=config.dropout, deterministic=deterministic)
        dense = functools.partial(
            Dense, dtype=self.dtype, kernel_init=bert_init, layout=self.layout
        )
        norm = functools.partial(layer_norm, config.norm_epsilon, True, self.dtype)
        attention = RelativeAttention(
            config.num_heads, config.dropout, self.dtype, self.layout, name="attention"
        )

        attended = attention(x, memory, relations, deterministic)
        x = norm("attention_norm")(x + drop(attended))

        hidden = dense(config.mlp_width, name="mlp_in")(x)
        hidden = drop(ACTIVATIONS[config.activation](hidden))
        hidden = dense(config.width, name="mlp_out")(hidden)
        x = norm("mlp_norm")(x + drop(hidden))
        x = self.layout.shard_batch(x)
        return x, x


class XLNet(ModelModule):
    """Piece ids to contextual vectors. `dtype` and `remat` are as in `Encoder`."""

    config: XLNetConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config)
        self.layers = nn.scan(
            rematerialized(Block, self.remat, static_argument=4),
            variable_axes={"params": 0, "intermediates": 0},
            split_rngs={"params": True, "dropout": True},
            in_axes=(1, nn.broadcast, nn.broadcast),
            unroll=scan_unroll(self.unroll, self.config.num_layers),
        )(self.config, self.dtype, self.layout)

    def __call__(
        self,
        piece_ids: Ids,
        segment_ids: Ids | None = None,
        type_ids: Ids | None = None,
        *,
        memory: XLNetMemory | None = None,
        order: Ids | None = None,
        positions: Targets | None = None,
        deterministic: bool = True,
        input_vectors: States | None = None,
    ) -> XLNetOutput:
        """A piece sees only the pieces of its own segment, and segment 0 is padding.

        order: each piece's rank in the factorization order. It then sees no piece of a later rank.
        positions: of the targets. A target's query sees only the pieces of earlier ranks.
        input_vectors: take the place of the pieces' rows in the table of embeddings.
        """
        if positions is not None and order is None:
            raise InputError("With `positions`, give the `order` in which they are predicted.")
        rows, length = piece_ids.shape
        if segment_ids is None:
            segment_ids = jnp.ones((rows, length), jnp.int32)
        if positions is None:
            positions = jnp.zeros((rows, 0), jnp.int32)
        memory = memory or XLNetMemory.empty(self.config, rows, 0)
        pieces = piece_ids if input_vectors is None else input_vectors

        x = self.embeddings(pieces, positions.shape[1], deterministic)
        x = self.layout.shard_batch(x)
        _, outputs = self._run_blocks(
            x, segment_ids, type_ids, memory, order, positions, deterministic
        )
        layers = jnp.concatenate([x[None], outputs.astype(jnp.float32)])
        return XLNetOutput(layers[-1, :, :length], layers[:, :, :length], layers[:, :, length:])

    def layers_at(
        self,
        layers: tuple[int, ...],
        piece_ids: Ids,
        segment_ids: Ids,
        type_ids: Ids | None,
        deterministic: bool,
    ) -> Layers:
        output = self(piece_ids, segment_ids, type_ids, deterministic=deterministic)
        last = self.config.num_layers
        return jnp.stack([output.last if n == last else output.layers[n] for n in layers])

    def _run_blocks(
        self,
        x: States,
        segment_ids: Ids,
        type_ids: Ids | None,
        memory: XLNetMemory,
        order: Ids | None,
        positions: Targets,
        deterministic: bool,
    ) -> tuple[States, Layers]:
        config = self.config
        type_ids = jnp.zeros_like(segment_ids) if type_ids is None else type_ids
        order = jnp.zeros_like(segment_ids) if order is None else order

        def of_queries(ids: Ids, change_at_targets: int = 0) -> Array:
            at_targets = jnp.take_along_axis(ids, positions, axis=1) + change_at_targets
            return jnp.concatenate([ids, at_targets], axis=1)[:, :, None]

        def of_keys(in_memory: Array | int, ids: Ids) -> Array:
            before = jnp.broadcast_to(in_memory, memory.segment_ids.shape)
            return jnp.concatenate([before, ids], axis=1)[:, None]

        # This is XLNet's attention mask. The memory comes before every rank.
        mask = of_queries(segment_ids) == of_keys(memory.segment_ids, segment_ids)
        mask &= of_queries(order, -1) >= of_keys(jnp.iinfo(jnp.int32).min, order)
        is_other_type = of_queries(type_ids) != of_keys(0, type_ids)
        length = segment_ids.shape[1]
        sinusoids = distance_sinusoids(length, mask.shape[2], config.width, config.relative_reach)
        sinusoids = shared_dropout(self, sinusoids, config.dropout, deterministic)
        relations = Relations(mask, is_other_type, sinusoids, positions)
        x = x.astype(self.dtype)
        return self.layers(x, memory.states.astype(self.dtype), relations, deterministic)

    # The stages of inference.

    def embed(self, piece_ids: Ids, *_: Ids) -> States:
        return self.embeddings(piece_ids, 0, True)

    def transform(self, x: States, segment_ids: Ids, type_ids: Ids) -> States:
        """Runs as many blocks as it is given the parameters of."""
        count = len(jax.tree.leaves(self.variables["params"]["layers"])[0])
        memory = XLNetMemory.empty(self.config.replace(num_layers=count), len(x), 0)
        last, _ = self._run_blocks(x, segment_ids, type_ids, memory, None, type_ids[:, :0], True)
        return last.astype(jnp.float32)


def _stages(
    _config: XLNetConfig, params: Params, layers: Sequence[int], one_by_one: bool
) -> list[Stage]:
    """Up to the deepest layer wanted, as scans that each end at a wanted layer."""
    stages = [Stage("embed", {"embeddings": params["embeddings"]}, None, 0)]
    ends = range(max(layers) + 1) if one_by_one else sorted({0, *layers})
    for start, end in itertools.pairwise(ends):
        weights = jax.tree.map(operator.itemgetter(slice(start, end)), params["layers"])
        stages.append(Stage("transform", {"layers": weights}, None, end))
    return stages


def _refuse_fused_attention(*_: object) -> NoReturn:
    raise ConfigError("Fused attention cannot add XLNet's distances and types.")


XLNET = Architecture(
    XLNetConfig,
    XLNet,
    unit="pieces",
    heads={"target_piece": tied_head},
    objective="permutation_lm",
    adapt=with_new_pieces,
    stages=_stages,
    fused_attention=_refuse_fused_attention,
)
