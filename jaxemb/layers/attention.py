"""Self-attention within segments: the attention mask, the reference kernel, and the layer."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.basic import bert_init, rms_norm
from jaxemb.layers.dense import Dense, SplitDense, einsum
from jaxemb.layers.dropout import drop, kept_by_dropout
from jaxemb.layers.execution import Layout
from jaxemb.layers.positions import Bias, Distances, Heads, Positions

Segments = Int[Array, "batch length"]
Kernel = Callable[..., Heads]
"""Attention from queries, keys, values and segment ids, with `scale` and `window` by keyword."""

ATTENTION_WEIGHTS = "attention_weights"
"""The name among a module's intermediates, when those are asked for."""
_MAX_UNCHUNKED_LENGTH = 1024  # The queries of a longer row are taken a chunk at a time.
_MAX_HEADS_AS_BITS = 31  # On a GPU, dropout's masks for all the heads share an int32.
_CHUNK_LENGTH = 256


def attention_mask(
    query_segments: Segments,
    key_segments: Segments,
    distances: Distances,
    causal: bool,
    window: int | Array | None,
) -> Bool[Array, "batch 1 queries keys"]:
    """A token sees its own segment. Padding sees padding, so no row of the softmax is empty."""
    mask = query_segments[:, None, :, None] == key_segments[:, None, None, :]
    if causal:
        mask &= distances >= 0
    if window is not None:
        mask &= abs(distances) <= window
    return mask


def _masked(logits: Array, mask: Array) -> Array:
    return logits + jnp.where(mask, 0, -1e30)


def query_key_distances(num_queries: int, num_keys: int) -> Distances:
    return jnp.arange(num_queries)[:, None] - jnp.arange(num_keys)


@dataclasses.dataclass(frozen=True)
class ReferenceKernel:
    """Attention by plain matmuls, in memory that grows linearly with a long row."""

    causal: bool
    bias: Bias | None
    dropout: float
    dropout_key: Array | None
    layout: Layout

    def __call__(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        segment_ids: Segments,
        *,
        scale: float,
        window: int | None,
    ) -> Heads:
        length = query.shape[2]
        keys_per_chunk = length if window is None else min(_CHUNK_LENGTH + 2 * window, length)
        is_whole = length <= _MAX_UNCHUNKED_LENGTH and keys_per_chunk == length
        is_plain = not self.bias and query.shape[1] <= _MAX_HEADS_AS_BITS
        if is_whole and is_plain and self.layout.is_for("gpu"):
            return self._attend_on_gpu(query, key, value, segment_ids, scale, window)
        query *= scale
        if is_whole:
            logits = self.logits(query, key, segment_ids, segment_ids, window)
            return self._weighted_sum(logits, value, self.dropout_key)

        @jax.checkpoint
        def attend_chunk(query_start: Array) -> Heads:
            key_start = jnp.clip(query_start - (window or 0), 0, length - keys_per_chunk)

            def at_queries(array: Array, axis: int) -> Array:
                return jax.lax.dynamic_slice_in_dim(array, query_start, _CHUNK_LENGTH, axis)

            def at_keys(array: Array, axis: int) -> Array:
                return jax.lax.dynamic_slice_in_dim(array, key_start, keys_per_chunk, axis)

            logits = self.logits(
                at_queries(query, axis=2),
                at_keys(key, axis=2),
                at_queries(segment_ids, axis=1),
                at_keys(segment_ids, axis=1),
                window,
                query_offset=query_start - key_start,
            )
            dropout_key = self.dropout_key
            if dropout_key is not None:
                dropout_key = jax.random.fold_in(dropout_key, query_start)
            return self._weighted_sum(logits, at_keys(value, axis=2), dropout_key)

        # The last chunk ends with the row, and so may repeat some of the one before.
        last_start = length - _CHUNK_LENGTH
        starts = np.minimum(np.arange(0, length, _CHUNK_LENGTH), last_start)
        chunks = jax.lax.map(attend_chunk, starts)
        batch, heads, _, head_size = query.shape
        earlier = jnp.moveaxis(chunks[:-1], 0, 2).reshape(batch, heads, -1, head_size)
        return jnp.concatenate([earlier[:, :, :last_start], chunks[-1]], axis=2)

    def logits(
        self,
        query: Heads,
        key: Heads,
        query_segments: Segments,
        key_segments: Segments,
        window: int | Array | None,
        query_offset: int | Array = 0,
    ) -> Float[Array, "batch heads queries keys"]:
        """Of scaled queries. `query_offset` is how far the first query lies after the first key."""
        distances = query_key_distances(query.shape[2], key.shape[2]) + query_offset
        at_least_float32 = jnp.promote_types(query.dtype, jnp.float32)
        logits = einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=at_least_float32)
        if self.bias:
            logits += self.bias(query, key, distances)
        mask = attention_mask(query_segments, key_segments, distances, self.causal, window)
        return _masked(logits, mask)

    def _attend_on_gpu(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        segment_ids: Segments,
        scale: float,
        window: int | None,
    ) -> Heads:
        """All that lies between the two matmuls is one kernel, forward and backward.

        Its time goes on reading memory. So the scores are stored in the queries' dtype, and
        dropout's mask as one bit for each head.
        """
        num_heads = query.shape[1]
        distances = query_key_distances(query.shape[2], key.shape[2])
        integer = np.min_scalar_type(-(2**num_heads))
        head_bits = 1 << np.arange(num_heads, dtype=integer)[:, None, None]

        @jax.checkpoint
        def weights(scores: Array, kept_bits: Array | None) -> Array:
            mask = attention_mask(segment_ids, segment_ids, distances, self.causal, window)
            softmax = jax.nn.softmax(_masked(scale * scores.astype(jnp.float32), mask))
            if kept_bits is not None:
                softmax = jnp.where(kept_bits & head_bits, softmax / (1 - self.dropout), 0)
            return softmax.astype(value.dtype)

        scores = einsum("bhqd,bhkd->bhqk", query, key)
        kept_bits = None
        if self.dropout_key is not None:
            is_kept = kept_by_dropout(scores.shape, self.dropout, self.dropout_key)
            kept_bits = (is_kept * head_bits).sum(axis=1, keepdims=True, dtype=integer)
        return einsum("bhqk,bhkd->bhqd", weights(scores, kept_bits), value)

    def _weighted_sum(self, logits: Array, value: Heads, dropout_key: Array | None) -> Heads:
        """Of the values, by the softmax of the logits."""
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
        total = weights.sum(axis=-1, keepdims=True)
        # A CPU divides the result, which is smaller. An accelerator fuses the division instead.
        divides_last = self.layout.is_for("cpu")
        if not divides_last:
            weights /= total
        weights = weights.astype(value.dtype)
        if dropout_key is not None:
            weights = drop(weights, self.dropout, dropout_key)
        output = einsum("bhqk,bhkd->bhqd", weights, value)
        return output / total if divides_last else output


class SelfAttention(nn.Module):
    width: int
    num_heads: int
    num_kv_heads: int | None = None
    """With fewer of these, each serves a group of query heads (grouped-query attention)."""
    head_dim: int | None = None
    """By default, the heads share the width."""
    qk_norm_epsilon: float | None = None
    """If set, each head's queries and keys go through an RMSNorm."""
    dropout: float = 0.0
    causal: bool = False
    qkv_bias: bool = True
    output_bias: bool = True
    windows: tuple[int | None, ...] = (None,)
    """For each layer in turn, how far a token sees to each side. None is as far as its segment."""
    dtype: DTypeLike = jnp.float32
    kernel: Kernel | None = None
    """A fused kernel, in place of the reference."""
    layout: Layout = Layout()

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.width // self.num_heads

    def setup(self) -> None:
        query_width = self.num_heads * self._head_dim
        kv_width = (self.num_kv_heads or self.num_heads) * self._head_dim
        widths = query_width, kv_width, kv_width
        self.qkv = SplitDense(
            sum(widths), self.qkv_bias, self.dtype, bert_init, layout=self.layout, widths=widths
        )
        self.output = Dense(self.width, self.output_bias, self.dtype, bert_init, layout=self.layout)
        if self.qk_norm_epsilon:
            self.query_norm = rms_norm(self.qk_norm_epsilon, self.dtype)
            self.key_norm = rms_norm(self.qk_norm_epsilon, self.dtype)

    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segment_ids: Segments,
        deterministic: bool,
        positions: Positions = Positions(),
        layer: Array | int = 0,
    ) -> Float[Array, "batch length width"]:
        query, key, value = self._project(x)
        if self.qk_norm_epsilon:
            query, key = self.query_norm(query), self.key_norm(key)
        query, key, bias = positions.apply(query, key, jnp.asarray(layer), self._project)
        scale = positions.scale(query.shape[-1])

        dropout_key = self.make_rng("dropout") if self.dropout and not deterministic else None
        reference = ReferenceKernel(self.causal, bias, self.dropout, dropout_key, self.layout)
        if self.is_mutable_collection("intermediates"):
            self._record_weights(reference, query * scale, key, segment_ids, layer)

        kernel = functools.partial(self.kernel or reference, scale=scale)
        heads = self._attend(kernel, layer, query, key, value, segment_ids)
        return self._combine(heads)

    @property
    def _is_length_major(self) -> bool:
        """Whether the projections are in the order (length, batch, width).

        Rows and heads then make one axis in memory, so cuBLAS takes them with no transposed copy.
        """
        return self.layout.is_for("gpu") and not self.kernel and not self.layout.shards_batch

    def _project(self, x: Float[Array, "batch length width"]) -> tuple[Heads, Heads, Heads]:
        if self._is_length_major:
            x = x.swapaxes(0, 1)
        shape = (*x.shape[:2], -1, self._head_dim)
        parts = [part.reshape(shape).astype(self.dtype) for part in self.qkv(x)]
        if self._is_length_major:
            # Without the barriers, the compiler would not write the gradients in that order.
            parts = [jax.lax.optimization_barrier(part).swapaxes(0, 1) for part in parts]
        query, key, value = (part.swapaxes(1, 2) for part in parts)
        if self.num_kv_heads:
            group_size = self.num_heads // self.num_kv_heads
            key, value = key.repeat(group_size, axis=1), value.repeat(group_size, axis=1)
        return query, key, value

    def _combine(self, heads: Heads) -> Float[Array, "batch length width"]:
        if not self._is_length_major:
            x = heads.swapaxes(1, 2)
            return self.output(x.reshape(*x.shape[:2], -1))
        x = jax.lax.optimization_barrier(heads.transpose(2, 0, 1, 3))
        return self.output(x.reshape(*x.shape[:2], -1)).swapaxes(0, 1)

    def _attend(self, kernel: Kernel, layer: Array | int, *inputs: Array) -> Heads:
        """Under a scan the layer's number is not known, so its window is picked as it runs."""
        distinct = list(dict.fromkeys(self.windows))
        branches = [functools.partial(kernel, window=window) for window in distinct]
        branch_by_layer = jnp.array([distinct.index(window) for window in self.windows])
        return jax.lax.switch(branch_by_layer[layer % len(self.windows)], branches, *inputs)

    def _record_weights(
        self,
        reference: ReferenceKernel,
        query: Heads,
        key: Heads,
        segment_ids: Segments,
        layer: Array | int,
    ) -> None:
        length = segment_ids.shape[1]
        windows = jnp.array([length if window is None else window for window in self.windows])
        window = windows[layer % len(windows)]
        logits = reference.logits(query, key, segment_ids, segment_ids, window)
        self.sow("intermediates", ATTENTION_WEIGHTS, jax.nn.softmax(logits))
