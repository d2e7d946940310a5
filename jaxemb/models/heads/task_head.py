"""The small layers that a task puts on top of a model."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from jaxemb.config import Config
from jaxemb.layers.basic import ACTIVATIONS, bert_init, layer_norm
from jaxemb.layers.dense import Dense
from jaxemb.layers.dropout import dropout
from jaxemb.models.architecture import Ids, States
from jaxemb.models.model_config import Width
from jaxemb.models.transformer.encoder_config import Activation

CONCAT_NORM_EPSILON = 1e-5


class HeadShape(Config):
    """The ways in which the task heads of the model families differ."""

    activation: Literal[Activation, "tanh"] | None = None
    """Of the hidden layer, if there is one."""
    bias: bool = True
    """Of the output layer."""
    hidden_bias: bool = True
    """Of the hidden layer and its norm."""
    norm_epsilon: PositiveFloat | None = None
    """Of the norm after the hidden layer, if there is one."""
    mean_pooling: bool = False
    """Whether each position reads the mean of its segment, in place of its own state."""
    late_pooling: bool = False
    """Whether each position gives the mean of its segment's scores."""
    concat_pooling: bool = False
    """Whether each position reads its segment's last state, maximum and mean, after a norm."""
    head_width: Width | None = None
    """Of the hidden layer, if it is not that of its input."""


def segment_means(states: States, segment_ids: Ids) -> States:
    """At each position, the mean over its segment."""

    def of_row(row: Array, ids: Array) -> Array:
        sums = jax.ops.segment_sum(row, ids, len(ids) + 1)
        return sums[ids] / jnp.bincount(ids, length=len(ids) + 1)[ids, None]

    return jax.vmap(of_row)(states, segment_ids)


def concat_pool(states: States, segment_ids: Ids) -> States:
    """At each position, its segment's last state, maximum and mean, side by side."""

    def of_row(row: Array, ids: Array) -> Array:
        last = jax.ops.segment_max(jnp.arange(len(ids)), ids, len(ids) + 1)
        maximum = jax.ops.segment_max(row, ids, len(ids) + 1)
        return jnp.concatenate([row[last[ids]], maximum[ids]], axis=-1)

    last_and_maximum = jax.vmap(of_row)(states, segment_ids)
    return jnp.concatenate([last_and_maximum, segment_means(states, segment_ids)], axis=-1)


class TaskHead(nn.Module):
    """A task's scores at each position."""

    outputs: int
    shape: HeadShape
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: States, segment_ids: Ids, deterministic: bool = True
    ) -> Float[Array, "batch length outputs"]:
        shape = self.shape
        if shape.mean_pooling:
            x = segment_means(x, segment_ids)
        if shape.concat_pooling:
            x = layer_norm(CONCAT_NORM_EPSILON, True, name="pooled")(concat_pool(x, segment_ids))
        if shape.activation:
            width = shape.head_width or x.shape[-1]
            x = Dense(width, shape.hidden_bias, self.dtype, bert_init, name="hidden")(x)
            x = ACTIVATIONS[shape.activation](x)
        if shape.norm_epsilon:
            x = layer_norm(shape.norm_epsilon, shape.hidden_bias, name="norm")(x)
        x = dropout(self, x.astype(jnp.float32), self.dropout, deterministic)
        scores = Dense(self.outputs, shape.bias, kernel_init=bert_init, name="output")(x)
        return segment_means(scores, segment_ids) if shape.late_pooling else scores
