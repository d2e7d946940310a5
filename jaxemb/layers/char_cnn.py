"""ELMo's token layer: a vector for a word, from its characters alone."""

import functools
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.basic import ACTIVATIONS, fan_in_init, uniform_init
from jaxemb.layers.dense import Dense, einsum, small_lookup
from jaxemb.layers.execution import Layout


@jax.custom_jvp
def _maximum(scores: Float[Array, "places ..."]) -> Float[Array, "..."]:
    """Over the first axis. JAX's own would keep every score to find the gradient's place."""
    return scores.max(axis=0)


@jax.custom_jvp
def _maximum_and_place(scores: Array) -> tuple[Array, Array]:
    """Both in one pass."""
    places = jax.lax.broadcasted_iota(jnp.int32, scores.shape, 0)

    def larger(one: tuple[Array, Array], other: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.maximum(one[0], other[0]), jnp.where(one[0] >= other[0], one[1], other[1])

    least = np.array(-np.inf, scores.dtype), np.int32(0)
    return jax.lax.reduce((scores, places), least, larger, (0,))


@_maximum_and_place.defjvp
def _both_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (best, place), (changes,) = _maximum_and_place(*primals), tangents
    is_best = jax.lax.broadcasted_iota(jnp.int32, changes.shape, 0) == place
    unmoved = cast(Array, np.zeros(place.shape, jax.dtypes.float0))  # JAX's tangent of an integer
    return (best, place), (jnp.where(is_best, changes, 0).sum(axis=0), unmoved)


@_maximum.defjvp
def _maximum_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (best, _), (change, _) = _both_jvp(primals, tangents)
    return best, change


class Filter(nn.Module):
    """A convolution over a word's characters, and its maximum over positions."""

    size: int
    count: int
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "characters ... width"],
        counted: Bool[Array, "places ..."] | None = None,
    ) -> Float[Array, "... count"]:
        """`counted` limits the maximum to some of the places at which the filter fits."""
        kernel = self.param("kernel", uniform_init(0.05), (self.size * x.shape[-1], self.count))
        bias = self.param("bias", nn.initializers.zeros, (self.count,))
        # As one matrix product, which every backend does well.
        places = len(x) - self.size + 1
        windows = jnp.concatenate([x[i : i + places] for i in range(self.size)], axis=-1)
        scores = einsum("...w,wc->...c", windows, kernel.astype(self.dtype))
        if counted is not None:
            scores = jnp.where(counted[..., None], scores, -jnp.inf)
        return _maximum(scores) + bias


class Highway(nn.Module):
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        def dense(name: str, bias: float) -> Array:
            layer = functools.partial(Dense, x.shape[-1], dtype=self.dtype, kernel_init=fan_in_init)
            return layer(bias_init=nn.initializers.constant(bias), layout=self.layout, name=name)(x)

        gate = nn.sigmoid(dense("gate", -2.0))
        return gate * nn.relu(dense("transform", 0.0)) + (1 - gate) * x


class CharCNN(nn.Module):
    num_characters: int
    character_width: int
    filters: tuple[tuple[int, int], ...]
    activation: str
    num_highways: int
    width: int
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(self, ids: Int[Array, "... characters"]) -> Float[Array, "... width"]:
        embed = nn.Embed(
            self.num_characters,
            self.character_width,
            embedding_init=uniform_init(1.0),
            name="characters",
        )
        # Id 0 fills the places that have no word, and the table has no row for it.
        by_place = jnp.maximum(ids.reshape(-1, ids.shape[-1]).T - 1, 0)
        characters = small_lookup(embed.embedding, by_place, self.dtype, self.layout)
        features = [
            Filter(size, count, self.dtype, name=f"filter_{index}")(characters)
            for index, (size, count) in enumerate(self.filters)
        ]
        x = ACTIVATIONS[self.activation](jnp.concatenate(features, axis=-1))
        x = x.reshape(*ids.shape[:-1], x.shape[-1])
        for index in range(self.num_highways):
            x = Highway(self.dtype, self.layout, name=f"highway_{index}")(x)
        if x.shape[-1] != self.width:
            x = Dense(
                self.width,
                dtype=self.dtype,
                kernel_init=fan_in_init,
                layout=self.layout,
                name="projection",
            )(x)
        return x.astype(jnp.float32)
