"""The small layers that a task puts on top of a model."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from pydantic import PositiveFloat

from jaxemb.config import Config
from jaxemb.layers.basic import ACTIVATIONS, Dense, bert_init, layer_norm
from jaxemb.layers.dropout import dropout
from jaxemb.models.base import Ids, States
from jaxemb.models.encoder_config import Activation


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
    """Whether each place reads the mean of its segment, in place of its own state."""


def segment_means(states: States, segment_ids: Ids) -> States:
    """At each place, the mean over its segment."""

    def of_row(row: Array, ids: Array) -> Array:
        sums = jax.ops.segment_sum(row, ids, len(ids) + 1)
        return sums[ids] / jnp.bincount(ids, length=len(ids) + 1)[ids, None]

    return jax.vmap(of_row)(states, segment_ids)


class TaskHead(nn.Module):
    """A task's scores at each place."""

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
        if shape.activation:
            hidden = Dense(
                x.shape[-1], shape.hidden_bias, self.dtype, kernel_init=bert_init, name="hidden"
            )
            x = ACTIVATIONS[shape.activation](hidden(x))
        if shape.norm_epsilon:
            x = layer_norm(shape.norm_epsilon, shape.hidden_bias, name="norm")(x)
        x = dropout(self, x.astype(jnp.float32), self.dropout, deterministic)
        return Dense(self.outputs, shape.bias, kernel_init=bert_init, name="output")(x)
