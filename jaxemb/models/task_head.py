"""The small layers that a task puts on top of a model."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxemb.layers.basic import ACTIVATIONS, Dense, bert_init
from jaxemb.layers.dropout import dropout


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
