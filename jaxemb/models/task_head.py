"""The small layers that a task puts on top of a model."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxemb.layers.basic import ACTIVATIONS, Dense, bert_init
from jaxemb.layers.dropout import dropout
from jaxemb.models.base import Ids, States


class TaskHead(nn.Module):
    """A task's scores at each place. With an `activation`, a hidden layer comes first."""

    outputs: int
    activation: str | None = None
    bias: bool = True
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, x: States, segment_ids: Ids, deterministic: bool = True
    ) -> Float[Array, "batch length outputs"]:
        if self.activation:
            hidden = Dense(x.shape[-1], dtype=self.dtype, kernel_init=bert_init, name="hidden")
            x = ACTIVATIONS[self.activation](hidden(x))
        x = dropout(self, x.astype(jnp.float32), self.dropout, deterministic)
        return Dense(self.outputs, self.bias, kernel_init=bert_init, name="output")(x)
