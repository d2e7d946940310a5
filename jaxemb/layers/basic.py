"""Flax's layers, set up so that `float32` means float32 on every device."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

Numbers = jax.Array | np.ndarray
"""A batch is made of NumPy arrays, which are JAX's inside a compiled step."""

# By default, TPUs and recent GPUs round the operands of a float32 product to fewer bits.
_FLOAT32 = jax.lax.Precision.HIGHEST
# Named, so that it holds in the backward pass too, where a float32 result brings float32 operands.
_BFLOAT16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


def _dot_as_matrix(x: jax.Array, kernel: jax.Array, _dimensions: Any, precision: Any) -> jax.Array:
    """With more than two axes, the kernel's gradient would cost a CPU a transposed copy."""
    product = jnp.dot(x.reshape(-1, len(kernel)), kernel, precision=precision)
    return product.reshape(*x.shape[:-1], kernel.shape[1])


Dense = functools.partial(nn.Dense, precision=_FLOAT32, dot_general=_dot_as_matrix)

# The two-pass variance: BERT has features in the hundreds, and one pass loses the rest.
LayerNorm = functools.partial(nn.LayerNorm, dtype=jnp.float32, use_fast_variance=False)


# For the backward pass, keep the products with weights, and recompute what lies between them:
# that is quicker than storing it.
KEEP_PRODUCTS = jax.checkpoint_policies.dots_with_no_batch_dims_saveable


def apply(module: nn.Module, params: Mapping[str, Any], *inputs: Numbers) -> jax.Array:
    """For a module that has only parameters, and gives one array."""
    return cast(jax.Array, module.apply({"params": params}, *inputs))


def einsum(subscripts: str, left: jax.Array, right: jax.Array, **options: Any) -> jax.Array:
    precision = _BFLOAT16 if jnp.result_type(left, right) == jnp.bfloat16 else _FLOAT32
    return jnp.einsum(subscripts, left, right, precision=precision, **options)


def gelu(x: jax.Array) -> jax.Array:
    """Through erf, as in PyTorch. JAX's goes through erfc, which takes twice as long."""
    exact = x.astype(jnp.float32)
    return (exact * 0.5 * (1 + jax.lax.erf(exact * 0.5**0.5))).astype(x.dtype)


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
