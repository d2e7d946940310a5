"""The Transformer that every model of the BERT and GPT families is a configuration of."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxemb.errors import ConfigError, InputError
from jaxemb.layers import positions
from jaxemb.layers.attention import Kernel, SelfAttention
from jaxemb.layers.basic import ACTIVATIONS, bert_init, layer_norm
from jaxemb.layers.convolution import Convolution, ConvolutionWeights
from jaxemb.layers.dense import Dense
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout, Remat, rematerialized, scan_unroll
from jaxemb.layers.fused_attention import fused_kernel
from jaxemb.models import growing
from jaxemb.models.architecture import Architecture, Ids, Layers, ModelModule, Params, Stage, States
from jaxemb.models.encoder_config import EncoderConfig
from jaxemb.models.heads.pretraining_heads import PIECE_HEADS
from jaxemb.text.vocabularies.vocabulary import Vocabulary

Pieces = Ids | States
"""The ids of pieces, or vectors that take the place of their rows in the table."""


class EncoderOutput(NamedTuple):
    last: States
    layers: Layers
    """The input layer, then each block's output."""


def positions_in_segments(segment_ids: Ids) -> Ids:
    """Count from 0 within each run of equal ids. Padding stays at 0."""
    index = jnp.arange(segment_ids.shape[1])
    begins = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    positions = index - jax.lax.cummax(jnp.where(begins, index, 0), axis=1)
    return jnp.where(segment_ids > 0, positions, 0)


def _norm(config: EncoderConfig, name: str | None = None) -> nn.Module:
    return layer_norm(config.norm.epsilon, config.biases, name=name)


class Embeddings(nn.Module):
    config: EncoderConfig
    layout: Layout

    @nn.compact
    def __call__(
        self, pieces: Pieces, segment_ids: Ids, type_ids: Ids, deterministic: bool
    ) -> States:
        config = self.config
        table = functools.partial(nn.Embed, features=config.table_width, embedding_init=bert_init)
        shard = self.layout.shard_batch
        x = shard(table(config.vocab_size, name="pieces")(pieces)) if pieces.ndim == 2 else pieces
        if config.embeddings.num_types:
            x += shard(table(config.embeddings.num_types, name="types")(type_ids))
        if config.embeddings.position_table:
            places = jnp.minimum(positions_in_segments(segment_ids), config.max_length - 1)
            rows = places + config.embeddings.position_offset
            x += shard(table(config.embeddings.num_positions, name="positions")(rows))
        if config.has_embedding_norm:
            x = shard(_norm(config, "norm")(x))
        return dropout(self, x, config.dropout, deterministic)


class Shared(NamedTuple):
    """What every block is handed."""

    segment_ids: Ids
    positions: positions.Positions
    convolution: Convolution | None


class Block(nn.Module):
    config: EncoderConfig
    dtype: DTypeLike
    attention_kernel: Kernel | None
    layout: Layout

    def setup(self) -> None:
        config = self.config
        self.attention = SelfAttention(
            config.width,
            config.attention.num_heads,
            dropout=config.attention.dropout,
            causal=config.attention.causal,
            use_bias=config.biases,
            windows=config.attention.windows,
            dtype=self.dtype,
            kernel=self.attention_kernel,
            layout=self.layout,
        )
        dense = functools.partial(
            Dense,
            use_bias=config.biases,
            dtype=self.dtype,
            kernel_init=bert_init,
            layout=self.layout,
        )
        self.mlp_in = dense(config.mlp.width * (1 + config.mlp.gated))
        self.mlp_out = dense(config.width)
        norm = functools.partial(layer_norm, config.norm.epsilon, config.biases, self.dtype)
        self.attention_norm, self.mlp_norm = norm(), norm()

    def __call__(
        self, given: States, layer: Int[Array, ""], shared: Shared, deterministic: bool
    ) -> tuple[States, States]:
        config, x = self.config, given
        drop = functools.partial(dropout, self, rate=config.dropout, deterministic=deterministic)
        context = shared.segment_ids, deterministic, shared.positions, layer
        if config.norm.first:
            x += drop(self.attention(self._input_norm(x, layer), *context))
            x += drop(self._mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + drop(self.attention(x, *context)))
            x = self.mlp_norm(x + drop(self._mlp(x)))
        if shared.convolution:
            x = shared.convolution.join_first_layer(x, given, shared.segment_ids, layer)
        x = self.layout.shard_batch(x)
        return x, x

    def _input_norm(self, x: States, layer: Array) -> States:
        """The first layer's is left out where the embeddings have just been normalised."""
        normed = self.attention_norm(x)
        x = x.astype(normed.dtype)
        return jnp.where(layer == 0, x, normed) if self.config.has_embedding_norm else normed

    def _mlp(self, x: States) -> States:
        activation, hidden = ACTIVATIONS[self.config.mlp.activation], self.mlp_in(x)
        if self.config.mlp.gated:
            hidden, gate = jnp.split(hidden, 2, axis=-1)
            return self.mlp_out(activation(hidden) * gate)
        return self.mlp_out(activation(hidden))


class RelativePositions(nn.Module):
    """Makes the positions that attention is handed, and holds any table that they have."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, segment_ids: Ids) -> positions.Positions:
        config = self.config
        match config.attention.relative_positions:
            case "rotary":
                return positions.Rotary(
                    positions_in_segments(segment_ids), config.attention.rotary_bases
                )
            case "bucketed":
                return positions.Bucketed(
                    self.param("embedding", bert_init, (32, config.attention.num_heads))
                )
            case "disentangled":
                table = self.param(
                    "embedding", bert_init, (2 * config.attention.relative_buckets, config.width)
                )
                return positions.Disentangled(
                    _norm(config, "norm")(table[None]), config.attention.relative_reach
                )
        return positions.Positions()


class Encoder(ModelModule):
    """Piece ids to contextual vectors.

    `dtype` is that of the matrix products and of what passes between them. Parameters, the sums
    in norms, a residual stream that is never normalised, and outputs stay float32.
    `remat` recomputes each block in the backward pass, to save memory.
    """

    config: EncoderConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def setup(self) -> None:
        config = self.config
        self.embeddings = Embeddings(config, self.layout)
        self.relative = RelativePositions(config)
        if config.embeddings.width:
            self.projection = Dense(config.width, kernel_init=bert_init, layout=self.layout)
        if config.embeddings.convolution:
            settings = config.embeddings.convolution_activation, config.norm.epsilon, self.dtype
            self.convolution = ConvolutionWeights(
                config.embeddings.convolution, config.width, *settings
            )
        if config.has_final_norm:
            self.final_norm = _norm(config)

        unroll = scan_unroll(self.unroll, config.num_layers)
        scan = functools.partial(nn.scan, in_axes=(0, nn.broadcast, nn.broadcast), unroll=unroll)
        stack = scan(
            rematerialized(Block, self.remat, static_argument=4),
            variable_axes={"params": 0, "intermediates": 0},
            split_rngs={"params": True, "dropout": True},
        )
        if config.shared_layers:  # a stack of one, run many times
            splits = {"params": False, "dropout": True}
            scan = functools.partial(scan, variable_axes={"intermediates": 0})
            stack = scan(stack, variable_broadcast="params", split_rngs=splits)
        self.layers = stack(config, self.dtype, self.attention_kernel, self.layout)

    def __call__(
        self,
        piece_ids: Ids,
        segment_ids: Ids | None = None,
        type_ids: Ids | None = None,
        *,
        deterministic: bool = True,
        input_vectors: States | None = None,
    ) -> EncoderOutput:
        """A piece sees only the pieces of its own segment, and segment 0 is padding.

        So an attention mask of ones and zeros is a valid `segment_ids`, and ids 1, 2, 3...
        pack several texts into a row. A segment that is too long for the model is an error.
        Under `jit`, where its length is not known, that row's vectors are NaN.

        `input_vectors` take the place of the pieces' rows in the table of embeddings.
        """
        if segment_ids is None:
            self._refuse(piece_ids.shape[1] > self.config.max_length)
            segment_ids = jnp.ones_like(piece_ids)
        everything = tuple(range(self.config.num_layers + 1))
        pieces = piece_ids if input_vectors is None else input_vectors
        layers = self.layers_at(everything, pieces, segment_ids, type_ids, deterministic)
        if piece_ids.shape[1] > self.config.max_length:
            too_long = positions_in_segments(segment_ids).max(axis=1) >= self.config.max_length
            self._refuse(not isinstance(too_long, jax.core.Tracer) and bool(too_long.any()))
            layers = jnp.where(too_long[:, None, None], jnp.nan, layers)
        return EncoderOutput(layers[-1], layers)

    def _refuse(self, is_too_long: bool) -> None:
        if is_too_long:
            raise InputError(f"The model reads at most {self.config.max_length} pieces.")

    def layers_at(
        self,
        layers: tuple[int, ...],
        pieces: Pieces,
        segment_ids: Ids,
        type_ids: Ids | None,
        deterministic: bool,
    ) -> Layers:
        first = self.embed(pieces, segment_ids, type_ids, deterministic)
        numbers = jnp.arange(self.config.num_layers)
        last, between = self._run_blocks(first, segment_ids, numbers, deterministic)
        ends = {0: first, self.config.num_layers: self.finish(last)}
        return jnp.stack([ends[n] if n in ends else between[n - 1] for n in layers])

    def _run_blocks(
        self, x: States, segment_ids: Ids, numbers: Int[Array, "layers"], deterministic: bool
    ) -> EncoderOutput:
        convolution = self.convolution() if self.config.embeddings.convolution else None
        shared = Shared(segment_ids, self.relative(segment_ids), convolution)
        numbers = numbers[:, None] if self.config.shared_layers else numbers
        x = x if self.config.norm.first else x.astype(self.dtype)
        last, layers = self.layers(x, numbers, shared, deterministic)
        layers = layers.reshape(-1, *x.shape)
        return EncoderOutput(last.astype(jnp.float32), layers.astype(jnp.float32))

    # The stages of inference.

    def embed(
        self, pieces: Pieces, segment_ids: Ids, type_ids: Ids | None, deterministic: bool = True
    ) -> States:
        type_ids = jnp.zeros(segment_ids.shape, int) if type_ids is None else type_ids
        x = self.embeddings(pieces, segment_ids, type_ids, deterministic)
        return self.projection(x) if self.config.embeddings.width else x

    def transform(self, x: States, segment_ids: Ids, numbers: Int[Array, "layers"]) -> States:
        """Through the blocks of these numbers, from 0, given just their parameters."""
        return self._run_blocks(x, segment_ids, numbers, True).last

    def finish(self, x: States, *_: Ids | None) -> States:
        return self.layout.shard_batch(self.final_norm(x)) if self.config.has_final_norm else x


def _stages(
    config: EncoderConfig, params: Params, layers: Sequence[int], one_by_one: bool
) -> list[Stage]:
    """Up to the deepest layer wanted, as scans that each end at a wanted layer."""

    def some(*names: str) -> Params:
        return {name: params[name] for name in names if name in params}

    stages = [Stage("embed", some("embeddings", "projection"), None, 0)]
    ends = range(max(layers) + 1) if one_by_one else sorted({0, *layers})
    for start, end in itertools.pairwise(ends):
        part = slice(None) if config.shared_layers else slice(start, end)
        weights = {"layers": jax.tree.map(operator.itemgetter(part), params["layers"])}
        weights |= some("relative", "convolution")
        stages.append(Stage("transform", weights, np.arange(start, end), end))
    if config.has_final_norm and config.num_layers in layers:
        stages.append(Stage("finish", some("final_norm"), None, config.num_layers))
    return stages


def _adapt(
    params: Params, config: EncoderConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    params = growing.with_new_pieces(params, config, old, new)
    return growing.with_more_positions(params, config.embeddings.position_offset, config.max_length)


def _fused_attention(config: EncoderConfig, platform: str, dtype: str) -> Kernel:
    if config.attention.relative_positions in ("bucketed", "disentangled"):
        raise ConfigError(
            f"Fused attention has no place for {config.attention.relative_positions} positions."
            " Use the reference attention."
        )
    return fused_kernel(
        platform, dtype, config.width // config.attention.num_heads, config.attention.causal
    )


ENCODER = Architecture(
    EncoderConfig,
    Encoder,
    unit="pieces",
    heads=PIECE_HEADS,
    objective="masked_lm",
    adapt=_adapt,
    stages=_stages,
    fused_attention=_fused_attention,
)
