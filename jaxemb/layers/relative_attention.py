"""XLNet's attention: a logit has a term for content, one for distance and one for token type.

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
    """What attention needs to know of each query and key. It is the same in every layer."""

    mask: Bool[Array, "batch queries keys"]
    is_other_type: Bool[Array, "batch queries keys"]
    sinusoids: Float[Array, "1 distances width"]
    target_positions: Int[Array, "batch targets"]


def distance_sinusoids(
    length: int, num_keys: int, width: int, max_distance: int | None
) -> Float[Array, "1 distances width"]:
    """All sines and then all cosines, for each distance from `num_keys - 1` down to `-length`."""
    distances = jnp.arange(num_keys - 1, -length - 1, -1)
    if max_distance:
        distances = jnp.clip(distances, -max_distance, max_distance)
    angles = distances[:, None] / 10_000 ** (jnp.arange(0, width, 2) / width)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)[None]


def _relative_shift(
    logits: Float[Array, "batch heads queries distances"], positions: Int[Array, "batch targets"]
) -> Float[Array, "batch heads queries keys"]:
    """The query at position i has its keys' distances in a row, from column `length - 1 - i`."""
    batch, heads, num_queries, num_distances = logits.shape
    length = num_queries - positions.shape[1]
    num_keys = num_distances - length
    # Read as rows that are one shorter, each row starts a column earlier than the one above.
    flat = logits[:, :, :length].reshape(batch, heads, -1)[..., length - 1 : -1]
    content_stream = flat.reshape(batch, heads, length, num_distances - 1)[..., :num_keys]
    take_keys = functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=num_keys, axis=1)
    for_each_target = jax.vmap(jax.vmap(take_keys, in_axes=(1, 0), out_axes=1))
    query_stream = for_each_target(logits[:, :, length:], length - 1 - positions)
    return jnp.concatenate([content_stream, query_stream], axis=2)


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
        memory: Float[Array, "batch memory width"],
        relations: Relations,
        deterministic: bool,
    ) -> Float[Array, "batch queries width"]:
        width = x.shape[-1]
        length = x.shape[1] - relations.target_positions.shape[1]
        dense = functools.partial(Dense, width, False, self.dtype, bert_init, layout=self.layout)
        context = jnp.concatenate([memory, x[:, :length]], axis=1)
        query = dense(name="query")(x)
        key = self._heads(dense(name="key")(context))
        value = self._heads(dense(name="value")(context))
        distance_key = self._heads(dense(name="distance_key")(relations.sinusoids))[0]
        type_key = self._heads(dense(name="type_key")(jnp.eye(2)[None]))[0]

        def biased_query(name: str) -> Heads:
            scaled = _Biased(name=name)(query) * (width // self.num_heads) ** -0.5
            return self._heads(scaled.astype(self.dtype))

        matmul = functools.partial(einsum, preferred_element_type=jnp.float32)
        by_type = matmul("bhqd,htd->bhqt", biased_query("type_query"), type_key)
        logits = matmul("bhqd,bhkd->bhqk", biased_query("content_query"), key)
        by_distance = matmul("bhqd,hrd->bhqr", biased_query("distance_query"), distance_key)
        logits += _relative_shift(by_distance, relations.target_positions)
        logits += jnp.where(relations.is_other_type[:, None], by_type[..., 1:], by_type[..., :1])

        weights = jax.nn.softmax(jnp.where(relations.mask[:, None], logits, -1e30))
        if self.is_mutable_collection("intermediates") and not self.is_initializing():
            self.sow("intermediates", ATTENTION_WEIGHTS, weights)
        weights = dropout(self, weights.astype(self.dtype), self.dropout, deterministic)
        output = einsum("bhqk,bhkd->bhqd", weights, value).swapaxes(1, 2).reshape(x.shape)
        # With every key masked, the softmax is even over all of them, the target's own included.
        output = jnp.where(relations.mask.any(-1, keepdims=True), output, 0)
        return dense(name="output")(output)

    def _heads(self, x: Float[Array, "batch length width"]) -> Heads:
        return x.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
