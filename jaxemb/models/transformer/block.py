"""One layer of the Transformer: attention, an MLP, and a norm for each."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxemb.layers import positions
from jaxemb.layers.attention import Kernel, SelfAttention
from jaxemb.layers.basic import ACTIVATIONS, bert_init, layer_norm, rms_norm
from jaxemb.layers.convolution import Convolution
from jaxemb.layers.dense import Dense, SplitDense
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout
from jaxemb.models.architecture import Ids, ReadPositions, States
from jaxemb.models.transformer.encoder_config import EncoderConfig


def make_norm(config: EncoderConfig, dtype: DTypeLike, name: str | None = None) -> nn.Module:
    if config.norm.kind == "rms":
        return rms_norm(config.norm.epsilon, dtype, name)
    return layer_norm(config.norm.epsilon, config.biases, dtype, name)


class BlockContext(NamedTuple):
    """The inputs that are the same for every block."""

    segment_ids: Ids
    positions: positions.Positions
    convolution: Convolution | None
    read_positions: ReadPositions | None


class Block(nn.Module):
    config: EncoderConfig
    dtype: DTypeLike
    attention_kernel: Kernel | None
    layout: Layout

    def setup(self) -> None:
        config = self.config
        attention = config.attention
        self.attention = SelfAttention(
            config.width,
            attention.num_heads,
            num_kv_heads=attention.num_kv_heads,
            head_dim=attention.head_dim,
            qk_norm_epsilon=config.norm.epsilon if attention.qk_norm else None,
            dropout=attention.dropout,
            causal=attention.causal,
            qkv_bias=config.has_bias("qkv"),
            output_bias=config.has_bias("attention_output"),
            windows=attention.windows,
            dtype=self.dtype,
            kernel=self.attention_kernel,
            layout=self.layout,
        )
        settings = config.has_bias("mlp"), self.dtype, bert_init
        widths = (config.mlp.width,) * (2 if config.mlp.gated else 1)
        self.mlp_in = SplitDense(sum(widths), *settings, layout=self.layout, widths=widths)
        self.mlp_out = Dense(config.width, *settings, layout=self.layout)
        self.attention_norm = make_norm(config, self.dtype)
        self.mlp_norm = make_norm(config, self.dtype)

    def __call__(
        self, inputs: States, layer: Int[Array, ""], context: BlockContext, deterministic: bool
    ) -> tuple[States, States]:
        """Returns its output twice: as the scan's carry, and as this layer's hidden states."""
        drop = functools.partial(
            dropout, self, rate=self.config.dropout, deterministic=deterministic
        )

        def attend(x: States) -> States:
            return self.attention(x, context.segment_ids, deterministic, context.positions, layer)

        def mlp(x: States) -> States:
            if context.read_positions is None:
                return self._mlp(x)
            is_last = layer == self.config.num_layers - 1
            sparse_mlp = functools.partial(Block._mlp_at, positions=context.read_positions)
            return nn.cond(is_last, sparse_mlp, Block._mlp, self, x)

        x = inputs
        if self.config.norm.first:
            x += drop(attend(self._pre_attention_norm(x, layer)))
            x += drop(mlp(self.mlp_norm(x)))
        else:
            x = self.attention_norm(x + drop(attend(x)))
            x = self.mlp_norm(x + drop(mlp(x)))
        if context.convolution:
            x = context.convolution.join_first_layer(x, inputs, context.segment_ids, layer)
        x = self.layout.shard_batch(x)
        return x, x

    def _pre_attention_norm(self, x: States, layer: Array) -> States:
        """The first layer skips this norm if the embeddings have just been normalised."""
        normed = self.attention_norm(x)
        x = x.astype(normed.dtype)
        return jnp.where(layer == 0, x, normed) if self.config.has_embedding_norm else normed

    def _mlp(self, x: States) -> States:
        activation = self._activation()

        @self.layout.recomputed
        def activate(hidden: States, gate: States | None = None) -> States:
            return activation(hidden) if gate is None else activation(hidden) * gate

        return self.mlp_out(activate(*self.mlp_in(x)))

    def _mlp_at(self, x: States, positions: ReadPositions) -> States:
        """Elsewhere the result is zero.

        It scatters in float32. XLA would share zeros of the activations' dtype with every dropout,
        and each would then read them from memory.
        """
        rows = jnp.arange(len(x))[:, None]
        selected = x.astype(jnp.float32).at[rows, positions].get(mode="fill", fill_value=0)
        outputs = self._mlp(selected)
        scattered = jnp.zeros(x.shape).at[rows, positions].add(outputs, mode="drop")
        return scattered.astype(outputs.dtype)

    def _activation(self) -> Callable[[Array], Array]:
        """cuBLAS applies GELU's tanh form inside the matmul. It differs by less than 5e-4."""
        mlp = self.config.mlp
        is_mixed_on_gpu = self.dtype == jnp.bfloat16 and self.layout.is_for("gpu")
        if is_mixed_on_gpu and mlp.activation == "gelu" and not mlp.gated:
            return ACTIVATIONS["gelu_tanh"]
        return ACTIVATIONS[mlp.activation]
