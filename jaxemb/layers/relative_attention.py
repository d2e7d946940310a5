"""XLNet's attention: a score has a term for content, one for distance and one for token type.

A row's queries are those of its pieces (the content stream), followed by one for each target (the
query stream). Its keys are those of the memory, followed by those of its pieces.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.attention import ATTENTION_WEIGHTS
from jaxemb.layers.basic import bert_init
from jaxemb.layers.dense import Dense, einsum
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout
from jaxemb.layers.positions import Heads


class Relations(NamedTuple):
    """How each query stands to each key. It is the same in every layer."""

    seen: Bool[Array, "batch queries keys"]
    other_type: Bool[Array, "batch queries keys"]
    sinusoids: Float[Array, "1 distances width"]
    """From `distance_sinusoids`."""
    positions: Int[Array, "batch targets"]
    """Where in its row each target is."""


def distance_sinusoids(
    length: int, keys: int, width: int, reach: int | None
) -> Float[Array, "1 distances width"]:
    """All sines and then all cosines, for each distance from `keys - 1` down to `-length`.

    A distance is a query's place less a key's. One beyond `reach` counts as that.
    """
    distances = jnp.arange(keys - 1, -length - 1, -1)
    distances = jnp.clip(distances, -reach, reach) if reach else distances
    angles = distances[:, None] / 10_000 ** (jnp.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[None]


def _by_key(
    scores: Float[Array, "batch heads queries distances"], positions: Int[Array, "batch targets"]
) -> Float[Array, "batch heads queries keys"]:
    """The query at place i finds its keys' distances side by side, from column `length - 1 - i`."""
    batch, heads, queries, distances = scores.shape
    length = queries - positions.shape[1]
    keys = distances - length
    # Read as rows that are one shorter, each row starts a column earlier than the one above.
    flat = scores[:, :, :length].reshape(batch, heads, -1)[..., length - 1 : -1]
    of_pieces = flat.reshape(batch, heads, length, distances - 1)[..., :keys]
    window = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=keys, axis=1)
    each_target = jax.vmap(jax.vmap(window, in_axes=(1, 0), out_axes=1))
    of_targets = each_target(scores[:, :, length:], length - 1 - positions)
    return jnp.concatenate([of_pieces, of_targets], axis=2)


class _Biased(nn.Module):
    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return x + self.param("bias", bert_init, x.shape[-1:])


class RelativeAttention(nn.Module):
    num_heads: int
    dropout: float = 0.0
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch queries width"],
        memory: Float[Array, "batch remembered width"],
        relations: Relations,
        deterministic: bool,
    ) -> Float[Array, "batch queries width"]:
        width, length = x.shape[-1], x.shape[1] - relations.positions.shape[1]
        dense = functools.partial(
            Dense, width, False, self.dtype, kernel_init=bert_init, layout=self.layout
        )
        context = jnp.concatenate([memory, x[:, :length]], axis=1)
        query = dense(name="query")(x)
        key, value = (self._heads(dense(name=name)(context)) for name in ("key", "value"))
        distance_key = self._heads(dense(name="distance_key")(relations.sinusoids))[0]
        type_key = self._heads(dense(name="type_key")(jnp.eye(2)[None]))[0]

        def term(name: str, subscripts: str, keys: Array) -> Array:
            scaled = _Biased(name=f"{name}_query")(query) * (width // self.num_heads) ** -0.5
            return einsum(subscripts, self._heads(scaled.astype(self.dtype)), keys, jnp.float32)

        by_type = term("type", "bhqd,htd->bhqt", type_key)
        scores = (
            term("content", "bhqd,bhkd->bhqk", key)
            + _by_key(term("distance", "bhqd,hrd->bhqr", distance_key), relations.positions)
            + jnp.where(relations.other_type[:, None], by_type[..., 1:], by_type[..., :1])
        )
        weights = jax.nn.softmax(jnp.where(relations.seen[:, None], scores, -1e30))
        if self.is_mutable_collection("intermediates") and not self.is_initializing():
            self.sow("intermediates", ATTENTION_WEIGHTS, weights)
        weights = dropout(self, weights.astype(self.dtype), self.dropout, deterministic)
        mixed = einsum("bhqk,bhkd->bhqd", weights, value).swapaxes(1, 2).reshape(x.shape)
        # With every key hidden, the softmax is even over all of them, the target's own included.
        return dense(name="output")(jnp.where(relations.seen.any(-1, keepdims=True), mixed, 0))

    def _heads(self, x: Float[Array, "batch length width"]) -> Heads:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
