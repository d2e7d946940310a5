"""Flax's layers, set up so that `float32` means float32 on every device."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import Precision
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxemb.layers.execution import arrangement

Numbers = jax.Array | np.ndarray
"""A batch is made of NumPy arrays, which are JAX's inside a compiled step."""

# By default, TPUs and recent GPUs round the operands of a float32 product to fewer bits.
_FLOAT32 = Precision.HIGHEST
# Named, so that it holds in the backward pass too, where a float32 result brings float32 operands.
_BFLOAT16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


def _dense_product(x: Array, kernel: Array, _dimensions: object, precision: Precision) -> Array:
    """A CPU gets a matrix: with more axes, the kernel's gradient would cost it a transposed copy.

    A TPU keeps the axes, since its compiler can then lay the result out as the next step needs.
    """
    rows = x.reshape(-1, len(kernel)) if arrangement().platform == "cpu" else x
    return jnp.dot(rows, kernel, precision=precision).reshape(*x.shape[:-1], kernel.shape[1])


Dense = functools.partial(nn.Dense, precision=_FLOAT32, dot_general=_dense_product)


def layer_norm(
    epsilon: float, biased: bool, dtype: DTypeLike = jnp.float32, name: str | None = None
) -> nn.Module:
    """Its sums are float32, and its result is of `dtype`.

    A variance in one pass loses digits to BERT's features in the hundreds, but fewer than
    bfloat16 does.
    """
    one_pass = jnp.dtype(dtype) != jnp.float32
    return nn.LayerNorm(epsilon, dtype, use_bias=biased, use_fast_variance=one_pass, name=name)


def small_lookup(table: Float[Array, "rows width"], ids: Numbers, dtype: DTypeLike) -> Array:
    """The rows of a small table. A TPU does this far sooner as a product than as a gather."""
    if arrangement().platform != "tpu":
        # Rounded after the lookup: a row's gradient sums too many terms for bfloat16.
        return table.take(ids, axis=0).astype(dtype)
    return einsum("...r,rw->...w", nn.one_hot(ids, len(table), dtype=dtype), table.astype(dtype))


def apply(module: nn.Module, params: Mapping[str, Any], *inputs: Numbers) -> jax.Array:
    """For a module that has only parameters, and gives one array."""
    return cast(jax.Array, module.apply({"params": params}, *inputs))


def has_bfloat16() -> bool:
    """NVIDIA's cards before Ampere, such as the T4, have not. XLA then multiplies in float32."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return not re.fullmatch(r"[1-7]\.\d", capability)


def einsum(
    subscripts: str, left: Array, right: Array, preferred_element_type: DTypeLike | None = None
) -> Array:
    is_half = jnp.result_type(left, right) == jnp.bfloat16 and has_bfloat16()
    product = functools.partial(jnp.einsum, precision=_BFLOAT16 if is_half else _FLOAT32)
    return product(subscripts, left, right, preferred_element_type=preferred_element_type)


def gelu(x: Array) -> Array:
    """Through erf, as in PyTorch. JAX's goes through erfc, which takes twice as long.

    For bfloat16, erf is the tanh of a fitted polynomial, which is quicker still. That is within
    3e-5 of the exact result, while bfloat16's own steps near 1 are 8e-3.
    """
    wide = x.astype(jnp.float32)
    if x.dtype == jnp.float32:
        erf = jax.lax.erf(wide * 0.5**0.5)
    else:
        square = jnp.minimum(wide * wide, 49.0)
        erf = jnp.tanh(wide * (0.7975078 + square * (0.03700565 - 0.00035152 * square)))
    return (wide * 0.5 * (1 + erf)).astype(x.dtype)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "relu": nn.relu,
    "silu": nn.silu,
    "tanh": jnp.tanh,
}

bert_init = nn.initializers.truncated_normal(0.02)
fan_in_init = nn.initializers.variance_scaling(1.0, "fan_in", "normal")


def uniform_init(bound: float) -> nn.initializers.Initializer:
    return lambda key, shape, dtype=jnp.float32: jax.random.uniform(
        key, shape, dtype, -bound, bound
    )
