"""Norms, activations and initializers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

Numbers = jax.Array | np.ndarray
"""A batch is made of NumPy arrays, which become JAX arrays inside a compiled step."""


def layer_norm(
    epsilon: float, use_bias: bool, dtype: DTypeLike = jnp.float32, name: str | None = None
) -> nn.Module:
    """A layer norm whose sums are float32, and whose result is of `dtype`.

    BERT has features in the hundreds, so a one-pass variance is precise enough only for bfloat16.
    """
    one_pass = jnp.dtype(dtype) != jnp.float32
    return nn.LayerNorm(epsilon, dtype, use_bias=use_bias, use_fast_variance=one_pass, name=name)


def rms_norm(epsilon: float, dtype: DTypeLike = jnp.float32, name: str | None = None) -> nn.Module:
    """As `layer_norm`, but it neither centres nor shifts."""
    return nn.RMSNorm(epsilon, dtype, name=name)


def apply(module: nn.Module, params: Mapping[str, Any], *inputs: Numbers) -> jax.Array:
    """For a module that has only parameters, and gives one array."""
    return cast(jax.Array, module.apply({"params": params}, *inputs))


def gelu(x: Array) -> Array:
    """Through erf, as in PyTorch. JAX's goes through erfc, which takes twice as long.

    For bfloat16, erf is the tanh of a fitted polynomial, which is quicker still. That is within
    3e-5 of the exact result, while bfloat16's own steps near 1 are 8e-3.
    """
    x32 = x.astype(jnp.float32)
    if x.dtype == jnp.float32:
        erf = jax.lax.erf(x32 * 0.5**0.5)
    else:
        square = jnp.minimum(x32 * x32, 49.0)
        erf = jnp.tanh(x32 * (0.7975078 + square * (0.03700565 - 0.00035152 * square)))
    return (x32 * 0.5 * (1 + erf)).astype(x.dtype)


def unit_vectors(x: jax.Array) -> jax.Array:
    """A vector of zeros stays as it is, and has a finite gradient."""
    return x * jax.lax.rsqrt(jnp.maximum((x * x).sum(axis=-1, keepdims=True), 1e-20))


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
