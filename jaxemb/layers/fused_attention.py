"""The fused (flash) attention kernels: Splash on a TPU, and cuDNN on a GPU."""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxemb.errors import ConfigError
from jaxemb.layers.attention import Kernel, Segments, attention_mask, query_key_distances
from jaxemb.layers.dense import has_bfloat16
from jaxemb.layers.positions import Heads

FUSED_LENGTH_STEP = 128
"""A fused kernel takes only rows whose length is a multiple of this."""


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
    length = segment_ids.shape[1]
    is_text = segment_ids > 0
    lengths = is_text.sum(axis=1)

    def by_mask(*heads: Array) -> Array:
        distances = query_key_distances(length, length)
        mask = attention_mask(segment_ids, segment_ids, distances, causal, window)
        return attend(*heads, mask=mask)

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


def fused_kernel(platform: str, dtype: str, head_size: int, causal: bool) -> Kernel:
    """The fused attention of a platform, or the reason against it."""
    if platform not in ("tpu", "gpu"):
        reason = f"needs a TPU or an NVIDIA GPU, and this is a {platform.upper()}"
    elif dtype != "bfloat16":
        reason = "computes in bfloat16, so it needs that dtype"
    elif platform == "gpu" and not has_bfloat16():
        reason = "on a GPU needs a card of the Ampere generation or later"
    elif platform == "gpu" and (head_size % 8 or head_size > 128):
        reason = f"on a GPU needs a head size that is a multiple of 8, up to 128, not {head_size}"
    else:
        kernel: Kernel = splash_attention if platform == "tpu" else cudnn_attention
        return functools.partial(kernel, causal=causal)
    raise ConfigError(f"Fused attention {reason}. Use the reference attention.")
