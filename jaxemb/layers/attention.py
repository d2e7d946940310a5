"""Self-attention within segments: the reference, and the fused kernels of TPUs and GPUs."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Dense, bert_init, einsum
from jaxemb.layers.dropout import dropout

Heads = Float[Array, "batch heads length depth"]
Segments = Int[Array, "batch length"]
Kernel = Callable[[Heads, Heads, Heads, Segments], Heads]
"""Attention from scaled queries, keys, values and segment ids."""

FUSED_LENGTH_STEP = 128


def visible(segment_ids: Segments, causal: bool) -> Bool[Array, "batch 1 length length"]:
    """Padding sees padding, so that no row of the softmax is empty."""
    same = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jnp.tril(same) if causal else same


class SelfAttention(nn.Module):
    num_heads: int
    dropout: float = 0.0
    causal: bool = False
    dtype: Any = jnp.float32
    kernel: Kernel | None = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch length width"], segment_ids: Segments, deterministic: bool
    ) -> Float[Array, "batch length width"]:
        batch, length, width = x.shape
        dense = functools.partial(Dense, dtype=self.dtype, kernel_init=bert_init)
        qkv = dense(3 * width, name="qkv")(x).reshape(batch, length, 3, self.num_heads, -1)
        query, key, value = (qkv[:, :, part].swapaxes(1, 2) for part in range(3))
        query = query * query.shape[-1] ** -0.5
        if self.kernel:
            mixed = self.kernel(query, key, value, segment_ids)
        else:
            scores = einsum("bhqd,bhkd->bhqk", query, key, preferred_element_type=jnp.float32)
            scores += jnp.where(visible(segment_ids, self.causal), 0, -1e30)
            # A softmax that divides last, when there is least to divide.
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
            kept = dropout(self, weights.astype(self.dtype), self.dropout, deterministic)
            mixed = einsum("bhqk,bhkd->bhqd", kept, value) / weights.sum(axis=-1, keepdims=True)
        return dense(width, name="output")(mixed.swapaxes(1, 2).reshape(batch, length, width))


def splash_attention(
    query: Heads, key: Heads, value: Heads, segment_ids: Segments, *, causal: bool, **options: Any
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, heads, length, _ = query.shape
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    masks = splash.MultiHeadMask([mask] * heads)
    with jax.ensure_compile_time_eval():
        kernel = splash.make_splash_mha_single_device(masks, **options)
    return jax.vmap(kernel)(query, key, value, splash.SegmentIds(segment_ids, segment_ids))


def cudnn_attention(
    query: Heads, key: Heads, value: Heads, segment_ids: Segments, *, causal: bool
) -> Heads:
    query, key, value = (heads.swapaxes(1, 2) for heads in (query, key, value))
    mask = visible(segment_ids, causal)
    mixed = jax.nn.dot_product_attention(
        query, key, value, mask=mask, scale=1.0, implementation="cudnn"
    )
    return mixed.swapaxes(1, 2)


def fused_kernel(platform: str, dtype: str, depth: int, causal: bool) -> Kernel:
    """The fused attention of a platform, for heads of size `depth`, or the reason against it."""
    if platform not in ("tpu", "gpu"):
        reason = f"needs a TPU or an NVIDIA GPU, and this is a {platform.upper()}"
    elif dtype != "bfloat16":
        reason = "computes in bfloat16, so it needs that dtype"
    elif platform == "gpu" and (depth % 8 or depth > 128):
        reason = f"on a GPU needs a head size that is a multiple of 8, up to 128, not {depth}"
    else:
        kernel: Any = splash_attention if platform == "tpu" else cudnn_attention
        return functools.partial(kernel, causal=causal)
    raise ConfigError(f"Fused attention {reason}. Use the reference attention.")
