"""The Transformer as a whole: embeddings, a stack of blocks, and its stages of inference."""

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
from jaxemb.layers.attention import Kernel
from jaxemb.layers.basic import bert_init
from jaxemb.layers.convolution import ConvolutionWeights
from jaxemb.layers.dense import Dense
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout, Remat, rematerialized, scan_unroll
from jaxemb.layers.fused_attention import fused_kernel
from jaxemb.models import growing
from jaxemb.models.architecture import (
    Architecture,
    Ids,
    Layers,
    ModelModule,
    Params,
    ReadPositions,
    Stage,
    States,
)
from jaxemb.models.heads.pretraining_heads import PIECE_HEADS
from jaxemb.models.transformer.block import Block, BlockContext, make_norm
from jaxemb.models.transformer.encoder_config import EncoderConfig
from jaxemb.text.vocabularies.vocabulary import Vocabulary

Tokens = Ids | States
"""Token ids, or vectors to use in place of their embeddings (transformers' `inputs_embeds`)."""
LayerIndices = Int[Array, "layers"]
_MPNET_BUCKETS = 32


class EncoderOutput(NamedTuple):
    last: States
    layers: Layers
    """The input layer, then each block's output."""


def positions_in_segments(segment_ids: Ids) -> Ids:
    """Count from 0 within each run of equal ids. Padding stays at 0."""
    index = jnp.arange(segment_ids.shape[1])
    is_start = segment_ids != jnp.roll(segment_ids, 1, axis=1)
    segment_start = jax.lax.cummax(jnp.where(is_start, index, 0), axis=1)
    return jnp.where(segment_ids > 0, index - segment_start, 0)


class Embeddings(nn.Module):
    config: EncoderConfig
    dtype: DTypeLike
    layout: Layout

    @nn.compact
    def __call__(
        self, tokens: Tokens, segment_ids: Ids, type_ids: Ids, deterministic: bool
    ) -> States:
        config = self.config
        embeddings = config.embeddings
        shard = self.layout.shard_batch

        def look_up(name: str, num_rows: int, ids: Ids) -> States:
            table = nn.Embed(num_rows, config.table_width, embedding_init=bert_init, name=name)
            return shard(table(ids).astype(jnp.float32))  # The table may be stored in 16 bits.

        x = look_up("pieces", config.vocab_size, tokens) if tokens.ndim == 2 else tokens
        if embeddings.num_types:
            x += look_up("types", embeddings.num_types, type_ids)
        if embeddings.position_table:
            position_ids = jnp.minimum(positions_in_segments(segment_ids), config.max_length - 1)
            position_ids += embeddings.position_offset
            x += look_up("positions", embeddings.num_positions, position_ids)
        x = x.astype(self.dtype)
        if config.has_embedding_norm:
            x = shard(make_norm(config, self.dtype, "norm")(x))
        return dropout(self, x, config.dropout, deterministic)


class RelativePositions(nn.Module):
    """Builds the position encoding that every layer's attention uses, and owns its parameters."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, segment_ids: Ids) -> positions.Positions:
        attention = self.config.attention
        match attention.relative_positions:
            case "rotary":
                indices = positions_in_segments(segment_ids)
                frequencies = positions.rotary_frequencies(
                    attention.rotary_bases, self.config.head_dim
                )
                if attention.rotary_scaling:
                    frequencies = positions.slowed(frequencies, **dict(attention.rotary_scaling))
                return positions.Rotary.at(indices, frequencies)
            case "bucketed":
                biases = self.param("embedding", bert_init, (_MPNET_BUCKETS, attention.num_heads))
                return positions.Bucketed(biases)
            case "disentangled":
                shape = (2 * attention.relative_buckets, self.config.width)
                table = self.param("embedding", bert_init, shape)
                normed = make_norm(self.config, jnp.float32, "norm")(table[None])
                return positions.Disentangled(normed, attention.relative_reach)
        return positions.Positions()


class Encoder(ModelModule):
    """Token ids to contextual vectors.

    `dtype` is that of the matmuls and the activations between them (mixed precision). Parameters,
    the sums in norms, a pre-norm residual stream and the outputs stay float32.
    `remat` is the rematerialization policy of each block, which trades time for memory.
    """

    config: EncoderConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def setup(self) -> None:
        config = self.config
        at_least_float32 = jnp.promote_types(self.dtype, jnp.float32)
        self.embeddings = Embeddings(config, at_least_float32, self.layout)
        self.relative = RelativePositions(config)
        if config.embeddings.width:
            self.projection = Dense(config.width, kernel_init=bert_init, layout=self.layout)
        if config.embeddings.convolution:
            self.convolution = ConvolutionWeights(
                config.embeddings.convolution,
                config.width,
                config.embeddings.convolution_activation,
                config.norm.epsilon,
                self.dtype,
            )
        if config.has_final_norm:
            self.final_norm = make_norm(config, at_least_float32)

        unroll = scan_unroll(self.unroll, config.num_layers)
        scan = functools.partial(nn.scan, in_axes=(0, nn.broadcast, nn.broadcast), unroll=unroll)
        stack = scan(
            rematerialized(Block, self.remat, static_argument=4),
            variable_axes={"params": 0, "intermediates": 0},
            split_rngs={"params": True, "dropout": True},
        )
        if config.shared_layers:
            # The parameters are still a stack, of one layer, which an outer scan runs many times.
            stack = scan(
                stack,
                variable_axes={"intermediates": 0},
                variable_broadcast="params",
                split_rngs={"params": False, "dropout": True},
            )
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
        """A token attends only to its own segment, and segment 0 is padding.

        So an attention mask of ones and zeros is a valid `segment_ids`, and ids 1, 2, 3...
        pack several texts into a row. A segment that is too long for the model is an error.
        Under `jit`, where its length is not known, that row's vectors are NaN.

        `input_vectors` are used in place of the tokens' embeddings.
        """
        max_length = self.config.max_length
        is_long_row = piece_ids.shape[1] > max_length
        refusal = f"The model reads at most {max_length} pieces."
        if segment_ids is None:
            if is_long_row:
                raise InputError(refusal)
            segment_ids = jnp.ones_like(piece_ids)
        tokens = piece_ids if input_vectors is None else input_vectors
        all_layers = tuple(range(self.config.num_layers + 1))
        layers = self.layers_at(all_layers, tokens, segment_ids, type_ids, deterministic)
        if is_long_row:
            too_long = positions_in_segments(segment_ids).max(axis=1) >= max_length
            if not isinstance(too_long, jax.core.Tracer) and too_long.any():
                raise InputError(refusal)
            layers = jnp.where(too_long[:, None, None], jnp.nan, layers)
        return EncoderOutput(layers[-1], layers)

    def layers_at(
        self,
        layers: tuple[int, ...],
        tokens: Tokens,
        segment_ids: Ids,
        type_ids: Ids | None,
        deterministic: bool,
    ) -> Layers:
        first = self.embed(tokens, segment_ids, type_ids, deterministic)
        last, block_outputs = self._run_blocks(
            first, segment_ids, self._layer_indices, deterministic
        )
        ends = {0: first, self.config.num_layers: self.finish(last)}
        return jnp.stack([ends[n] if n in ends else block_outputs[n - 1] for n in layers])

    def last_layer_for(
        self,
        read_positions: ReadPositions,
        tokens: Tokens,
        segment_ids: Ids,
        type_ids: Ids | None,
        deterministic: bool,
    ) -> States:
        """An unrolled last layer skips its MLP at the others. In a scan, all would pay for that."""
        first = self.embed(tokens, segment_ids, type_ids, deterministic)
        only = read_positions if scan_unroll(self.unroll, self.config.num_layers) > 1 else None
        blocks = self._run_blocks(first, segment_ids, self._layer_indices, deterministic, only)
        return self.finish(blocks.last)

    @property
    def _layer_indices(self) -> LayerIndices:
        """Built from literals, so that the compiler can settle each unrolled layer's branches.

        It does not fold an `arange`, nor a NumPy array inside a loop over microbatches.
        """
        return jnp.stack([jnp.int32(index) for index in range(self.config.num_layers)])

    def _run_blocks(
        self,
        x: States,
        segment_ids: Ids,
        indices: LayerIndices,
        deterministic: bool,
        read_positions: ReadPositions | None = None,
    ) -> EncoderOutput:
        convolution = self.convolution() if self.config.embeddings.convolution else None
        context = BlockContext(segment_ids, self.relative(segment_ids), convolution, read_positions)
        if self.config.shared_layers:
            indices = indices[:, None]  # an axis for each of the two scans
        if not self.config.norm.first:
            x = x.astype(self.dtype)
        last, layers = self.layers(x, indices, context, deterministic)
        layers = layers.reshape(-1, *x.shape)
        return EncoderOutput(last.astype(jnp.float32), layers.astype(jnp.float32))

    # Inference compiles the next three methods separately: see `_stages`.

    def embed(
        self, tokens: Tokens, segment_ids: Ids, type_ids: Ids | None, deterministic: bool = True
    ) -> States:
        type_ids = jnp.zeros(segment_ids.shape, int) if type_ids is None else type_ids
        x = self.embeddings(tokens, segment_ids, type_ids, deterministic)
        x = self.projection(x) if self.config.embeddings.width else x
        return x.astype(jnp.float32)

    def transform(self, x: States, segment_ids: Ids, indices: LayerIndices) -> States:
        """Run the blocks with these indices. The parameters must be those of just these blocks."""
        return self._run_blocks(x, segment_ids, indices, deterministic=True).last

    def finish(self, x: States, *_: Ids | None) -> States:
        if not self.config.has_final_norm:
            return x
        return self.layout.shard_batch(self.final_norm(x).astype(jnp.float32))


def _stages(
    config: EncoderConfig, params: Params, layers: Sequence[int], one_by_one: bool
) -> list[Stage]:
    """Run up to the deepest of `layers`, in scans that each end at one of them."""

    def params_of(*names: str) -> Params:
        return {name: params[name] for name in names if name in params}

    stages = [Stage("embed", params_of("embeddings", "projection"), None, 0)]
    ends = range(max(layers) + 1) if one_by_one else sorted({0, *layers})
    for start, end in itertools.pairwise(ends):
        blocks = slice(None) if config.shared_layers else slice(start, end)
        weights = {"layers": jax.tree.map(operator.itemgetter(blocks), params["layers"])}
        weights |= params_of("relative", "convolution")
        stages.append(Stage("transform", weights, np.arange(start, end), end))
    if config.has_final_norm and config.num_layers in layers:
        stages.append(Stage("finish", params_of("final_norm"), None, config.num_layers))
    return stages


def _adapt(
    params: Params, config: EncoderConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    params = growing.with_new_pieces(params, config, old, new)
    return growing.with_more_positions(params, config.embeddings.position_offset, config.max_length)


def _fused_attention(config: EncoderConfig, device: jax.Device, dtype: str) -> Kernel:
    if config.attention.relative_positions in ("bucketed", "disentangled"):
        raise ConfigError(
            f"Fused attention has no place for {config.attention.relative_positions} positions."
        )
    return fused_kernel(device, dtype, config.head_dim, config.attention.causal)


ENCODER = Architecture(
    EncoderConfig,
    Encoder,
    unit="pieces",
    heads=PIECE_HEADS,
    objective="masked_lm",
    adapt=_adapt,
    stages=_stages,
    has_int8=True,
    fused_attention=_fused_attention,
)
