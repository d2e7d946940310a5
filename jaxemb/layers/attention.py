"""Self-attention within segments: the reference, and the fused kernels of TPUs and GPUs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Dense, apply, bert_init, einsum, has_bfloat16
from jaxemb.layers.dropout import drop
from jaxemb.layers.execution import arrangement
from jaxemb.layers.positions import Bias, Distances, Heads, Positions

Segments = Int[Array, "batch length"]
Kernel = Callable[..., Heads]
"""Attention from scaled queries, keys, values and segment ids, with a `window` by keyword."""

ATTENTION_WEIGHTS = "attention_weights"
"""The name among a module's intermediates, when those are asked for."""
FUSED_LENGTH_STEP = 128
_MOST_AT_ONCE = 1024  # pieces whose scores are all held together. Longer rows go in chunks
_CHUNK = 256


def visible(
    asking: Segments,
    answering: Segments,
    distances: Distances,
    causal: bool,
    window: int | Array | None,
) -> Bool[Array, "batch 1 queries keys"]:
    """Padding sees padding, so that no row of the softmax is empty."""
    seen = asking[:, None, :, None] == answering[:, None, None, :]
    seen = seen & (distances >= 0) if causal else seen
    return seen if window is None else seen & (abs(distances) <= window)


@dataclasses.dataclass(frozen=True)
class _Reference:
    """Attention by plain products, in memory that grows linearly with a long row."""

    causal: bool
    bias: Bias | None
    dropout: float
    dropout_key: Array | None

    def __call__(
        self, query: Heads, key: Heads, value: Heads, segment_ids: Segments, window: int | None
    ) -> Heads:
        length = query.shape[2]
        reach = length if window is None else min(_CHUNK + 2 * window, length)
        if length <= _MOST_AT_ONCE and reach == length:
            inputs = query, key, value, segment_ids, segment_ids
            return self._mix(*inputs, 0, window, self.dropout_key)

        @jax.checkpoint
        def chunk(start: Array) -> Heads:
            first = jnp.clip(start - (window or 0), 0, length - reach)
            own = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=_CHUNK
            )
            near = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=reach
            )
            heads = own(query, axis=2), near(key, axis=2), near(value, axis=2)
            segments = own(segment_ids, axis=1), near(segment_ids, axis=1)
            dropping = (
                None if self.dropout_key is None else jax.random.fold_in(self.dropout_key, start)
            )
            return self._mix(*heads, *segments, start - first, window, dropping)

        # The last chunk ends with the row, and so may repeat some of the one before.
        starts = np.minimum(np.arange(0, length, _CHUNK), length - _CHUNK)
        chunks = jax.lax.map(chunk, starts)
        *batch_and_heads, _, depth = query.shape
        whole = jnp.moveaxis(chunks[:-1], 0, 2).reshape(*batch_and_heads, -1, depth)
        return jnp.concatenate([whole[:, :, : length - _CHUNK], chunks[-1]], axis=2)

    def scores(
        self,
        query: Heads,
        key: Heads,
        asking: Segments,
        answering: Segments,
        lead: int | Array,
        window: int | Array | None,
    ) -> Float[Array, "batch heads queries keys"]:
        """`lead` is how far the first query lies after the first key."""
        distances = _distances(query.shape[2], key.shape[2]) + lead
        scores = einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
        if self.bias:
            scores += self.bias(query, key, distances)
        seen = visible(asking, answering, distances, self.causal, window)
        return scores + jnp.where(seen, 0, -1e30)

    def _mix(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        asking: Segments,
        answering: Segments,
        lead: int | Array,
        window: int | None,
        dropout_key: Array | None,
    ) -> Heads:
        scores = self.scores(query, key, asking, answering, lead, window)
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        total = weights.sum(axis=-1, keepdims=True)
        # A CPU divides the result, which is smaller. An accelerator fuses the division instead.
        divides_last = arrangement().platform == "cpu"
        kept = (weights if divides_last else weights / total).astype(value.dtype)
        kept = kept if dropout_key is None else drop(kept, self.dropout, dropout_key)
        mixed = einsum("bhqk,bhkd->bhqd", kept, value)
        return mixed / total if divides_last else mixed


def _distances(queries: int, keys: int) -> Distances:
    return jnp.arange(queries)[:, None] - jnp.arange(keys)


def _thirds(weights: Mapping[str, Array]) -> list[dict[str, Array]]:
    arrays = list(weights.values())
    if arrangement().recomputed == "nothing":
        # Left free, the compiler would transpose the kernel and its optimizer's state at each step.
        arrays = [with_layout_constraint(x, Layout(tuple(range(x.ndim)))) for x in arrays]
    parts = [jnp.split(array, 3, axis=-1) for array in arrays]
    return [dict(zip(weights, part, strict=True)) for part in zip(*parts, strict=True)]


class SelfAttention(nn.Module):
    num_heads: int
    dropout: float = 0.0
    causal: bool = False
    dtype: DTypeLike = jnp.float32
    kernel: Kernel | None = None
    biases: bool = True
    windows: tuple[int | None, ...] = (None,)
    """For each layer in turn, how far a piece sees to each side. None is as far as its segment."""

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch length width"],
        segment_ids: Segments,
        deterministic: bool,
        positions: Positions = Positions(),  # noqa: B008  (it is immutable)
        layer: Array | int = 0,
    ) -> Float[Array, "batch length width"]:
        width = x.shape[-1]
        dense = functools.partial(
            Dense, use_bias=self.biases, dtype=self.dtype, kernel_init=bert_init
        )
        qkv = dense(3 * width, name="qkv")

        def project(x: Array) -> tuple[Heads, Heads, Heads]:
            if arrangement().platform == "tpu" and not self.is_initializing():
                # A TPU writes three products in the heads' layout. One joint product needs copies.
                third, weights = (
                    dense(width, parent=None, name="qkv"),
                    self.variables["params"]["qkv"],
                )
                parts = [apply(third, each, x) for each in _thirds(weights)]
            else:
                parts = jnp.split(qkv(x), 3, axis=-1)
            shape = (*x.shape[:2], self.num_heads, -1)
            query, key, value = (part.reshape(shape).swapaxes(1, 2) for part in parts)
            return query, key, value

        query, key, value = project(x)
        query, key, bias = positions.apply(query, key, jnp.asarray(layer), project)
        drops = self.dropout and not deterministic
        dropout_key = self.make_rng("dropout") if drops else None
        reference = _Reference(self.causal, bias, self.dropout, dropout_key)
        if self.is_mutable_collection("intermediates"):
            reaches = jnp.array([x.shape[1] if each is None else each for each in self.windows])
            window = reaches[layer % len(reaches)]
            scores = reference.scores(query, key, segment_ids, segment_ids, 0, window)
            self.sow("intermediates", ATTENTION_WEIGHTS, jax.nn.softmax(scores))
        attend: Kernel = self.kernel or reference
        # Under a scan the layer's number is not known, so its pattern is picked as it runs.
        distinct = list(dict.fromkeys(self.windows))
        choice = jnp.array(list(map(distinct.index, self.windows)))[layer % len(self.windows)]
        patterns = [functools.partial(attend, window=window) for window in distinct]
        mixed = jax.lax.switch(choice, patterns, query, key, value, segment_ids)
        return dense(width, name="output")(mixed.swapaxes(1, 2).reshape(x.shape))


def splash_attention(
    query: Heads,
    key: Heads,
    value: Heads,
    segment_ids: Segments,
    *,
    causal: bool,
    window: int | None,
    interpret: bool = False,
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, length, _ = query.shape
    mask: splash.Mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    if window is not None:
        mask = splash.LocalMask((length, length), (window, 0 if causal else window), 0)
    masks = splash.MultiHeadMask([mask] * heads)
    # A large tile keeps the matrix unit busy, but a window can skip only whole tiles.
    largest = length if window is None else max(2 * window, FUSED_LENGTH_STEP)
    tile = next(n for n in (512, 256, 128) if n <= largest and length % n == 0)
    tiles = splash.BlockSizes(
        tile, tile, block_q_dkv=tile, block_kv_dkv=tile, block_q_dq=tile, block_kv_dq=tile
    )
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(masks, block_sizes=tiles, interpret=interpret)
    return jax.vmap(kernel)(query, key, value, splash.SegmentIds(segment_ids, segment_ids))


def cudnn_attention(
    query: Heads,
    key: Heads,
    value: Heads,
    segment_ids: Segments,
    *,
    causal: bool,
    window: int | None,
    library: Literal["cudnn", "xla"] = "cudnn",
) -> Heads:
    """Rows of one text each go by their lengths. Packed rows need a mask, which is slower."""
    attend = functools.partial(jax.nn.dot_product_attention, scale=1.0, implementation=library)
    length, is_text = segment_ids.shape[1], segment_ids > 0
    lengths = is_text.sum(axis=1)

    def by_mask(*heads: Array) -> Array:
        distances = _distances(length, length)
        return attend(*heads, mask=visible(segment_ids, segment_ids, distances, causal, window))

    def by_lengths(*heads: Array) -> Array:
        # Past a row's length, cuDNN promises nothing of its output or its gradients.
        def cleared(heads: Array) -> Array:
            return jnp.where(is_text[:, :, None, None], heads, 0)

        seen = jnp.maximum(lengths, 1)
        heads = tuple(map(cleared, heads))
        mixed = attend(*heads, is_causal=causal, query_seq_lengths=seen, key_value_seq_lengths=seen)
        return cleared(mixed)

    heads = [each.swapaxes(1, 2) for each in (query, key, value)]
    if window is not None:
        return by_mask(*heads).swapaxes(1, 2)
    unpacked = jnp.where(jnp.arange(length) < lengths[:, None], segment_ids[:, :1], 0)
    return jax.lax.cond((segment_ids == unpacked).all(), by_lengths, by_mask, *heads).swapaxes(1, 2)


def fused_kernel(platform: str, dtype: str, depth: int, causal: bool) -> Kernel:
    """The fused attention of a platform, for heads of size `depth`, or the reason against it."""
    if platform not in ("tpu", "gpu"):
        reason = f"needs a TPU or an NVIDIA GPU, and this is a {platform.upper()}"
    elif dtype != "bfloat16":
        reason = "computes in bfloat16, so it needs that dtype"
    elif platform == "gpu" and not has_bfloat16():
        reason = "on a GPU needs a card of the Ampere generation or later"
    elif platform == "gpu" and (depth % 8 or depth > 128):
        reason = f"on a GPU needs a head size that is a multiple of 8, up to 128, not {depth}"
    else:
        kernel: Kernel = splash_attention if platform == "tpu" else cudnn_attention
        return functools.partial(kernel, causal=causal)
    raise ConfigError(f"Fused attention {reason}. Use the reference attention.")
