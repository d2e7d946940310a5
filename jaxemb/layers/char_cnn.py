"""ELMo's token layer: a vector for a word, from its characters alone."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxemb.layers.basic import ACTIVATIONS, Dense, einsum, fan_in_init, uniform_init


class Filter(nn.Module):
    """A convolution over a word's characters, and its maximum over positions."""

    size: int
    count: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "... characters width"]) -> Float[Array, "... count"]:
        kernel = self.param("kernel", uniform_init(0.05), (self.size * x.shape[-1], self.count))
        bias = self.param("bias", nn.initializers.zeros, (self.count,))
        # As one matrix product, which every backend does well.
        places = x.shape[-2] - self.size + 1
        windows = jnp.concatenate([x[..., i : i + places, :] for i in range(self.size)], axis=-1)
        return einsum("...w,wc->...c", windows, kernel.astype(self.dtype)).max(axis=-2) + bias


class Highway(nn.Module):
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        def dense(name: str, bias: float) -> Array:
            inits: Any = {"kernel_init": fan_in_init, "bias_init": nn.initializers.constant(bias)}
            return Dense(x.shape[-1], dtype=self.dtype, name=name, **inits)(x)

        gate = nn.sigmoid(dense("gate", -2.0))
        return gate * nn.relu(dense("transform", 0.0)) + (1 - gate) * x


class CharCNN(nn.Module):
    num_characters: int
    character_width: int
    filters: tuple[tuple[int, int], ...]
    activation: str
    num_highways: int
    width: int
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, ids: Int[Array, "... characters"]) -> Float[Array, "... width"]:
        embed = nn.Embed(
            self.num_characters,
            self.character_width,
            embedding_init=uniform_init(1.0),
            name="characters",
        )
        # Id 0 fills the places that have no word, and the table has no row for it.
        # Rounded after the lookup: a row's gradient sums too many terms for bfloat16.
        characters = embed(jnp.maximum(ids - 1, 0)).astype(self.dtype)
        features = [
            Filter(size, count, self.dtype, name=f"filter_{index}")(characters)
            for index, (size, count) in enumerate(self.filters)
        ]
        x = ACTIVATIONS[self.activation](jnp.concatenate(features, axis=-1))
        for index in range(self.num_highways):
            x = Highway(self.dtype, name=f"highway_{index}")(x)
        if x.shape[-1] != self.width:
            x = Dense(self.width, dtype=self.dtype, kernel_init=fan_in_init, name="projection")(x)
        return x.astype(jnp.float32)
