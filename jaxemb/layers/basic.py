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
"""A batch is made of NumPy arrays, which are JAX's inside a compiled step."""


def layer_norm(
    epsilon: float, biased: bool, dtype: DTypeLike = jnp.float32, name: str | None = None
) -> nn.Module:
    """Its sums are float32, and its result is of `dtype`.

    A variance in one pass loses digits to BERT's features in the hundreds, but fewer than
    bfloat16 does.
    """
    one_pass = jnp.dtype(dtype) != jnp.float32
    return nn.LayerNorm(epsilon, dtype, use_bias=biased, use_fast_variance=one_pass, name=name)


def apply(module: nn.Module, params: Mapping[str, Any], *inputs: Numbers) -> jax.Array:
    """For a module that has only parameters, and gives one array."""
    return cast(jax.Array, module.apply({"params": params}, *inputs))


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
