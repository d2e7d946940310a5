"""Dropout with a cheap mask.

Flax's runs a cipher for every element. Over attention weights that takes minutes to compile for
a TPU, and gigabytes of its memory. Here one key is drawn, and each element takes a short hash of
that key and its own index. So the mask is also the same however the array is sharded.

An array's first axis must be the batch, of which a device may hold only a part. Anything else,
such as a weight, takes `shared_dropout`.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl, threefry2x32_p, threefry_prng_impl
from jaxtyping import Array, Bool, Float, UInt32

from jaxemb.devices import sharding


def _scramble(x: Array) -> Array:
    """MurmurHash3's finalizer: each bit of the input flips about half of the output's."""
    x = (x ^ x >> 16) * jnp.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * jnp.uint32(0xC2B2AE35)
    return x ^ x >> 16


def _count_rows(shape: tuple[int, ...]) -> UInt32[Array, "... 1"]:
    return jnp.arange(math.prod(shape[:-1]), dtype=jnp.uint32).reshape(*shape[:-1], 1)


def row_numbers(shape: tuple[int, ...]) -> UInt32[Array, "... 1"]:
    """A number for each row of an array of this shape, counted through the whole batch."""
    rows = _count_rows(shape)
    return rows + jnp.uint32(sharding.first_row(rows.size))


def _keeping_rows(derive: Callable[..., Array]) -> Callable[..., Array]:
    """Derive keys from a key's first two numbers as usual, and hand on its other two unchanged."""

    def derived(key_data: Array, argument: object) -> Array:
        keys = derive(key_data[:2], argument)
        return jnp.concatenate([keys, jnp.broadcast_to(key_data[2:], keys.shape)], axis=-1)

    return derived


_MICROBATCH_KEYS: Any = define_prng_impl(
    key_shape=(4,),
    seed=lambda seed: jnp.append(threefry_prng_impl.seed(seed), jnp.uint32([0, 1])),
    split=_keeping_rows(threefry_prng_impl.split),
    fold_in=_keeping_rows(threefry_prng_impl.fold_in),
    random_bits=lambda key_data, *size: threefry_prng_impl.random_bits(key_data[:2], *size),
    name="microbatch",
    tag="micro",
)


def microbatch_key(key: jax.Array, index: Array, count: int) -> jax.Array:
    """With this key, rows `index`, `index + count`... of a batch lose what they would with `key`.

    The two numbers travel inside the key, so that they reach every layer through Flax's streams.
    """
    key_data = jnp.append(jax.random.key_data(key), jnp.array([index, count], jnp.uint32))
    return jax.random.wrap_key_data(key_data, impl=_MICROBATCH_KEYS)


def _in_whole_batch(numbers: UInt32[Array, "... 1"], key: jax.Array) -> UInt32[Array, "... 1"]:
    if jax.random.key_impl(key) != _MICROBATCH_KEYS:
        return numbers
    index, count = jax.random.key_data(key)[2:]
    per_row = math.prod(numbers.shape[1:])
    row, within_row = jnp.divmod(numbers, per_row)
    return (row * count + index) * per_row + within_row


def uniform(key: jax.Array, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """What `jax.random.uniform` would draw for these rows, if it drew for the whole batch."""
    indices = row_numbers(shape) * shape[-1] + jnp.arange(shape[-1], dtype=jnp.uint32)
    key_words = jax.random.key_data(key)[:2]
    first, second = threefry2x32_p.bind(*key_words, jnp.zeros_like(indices), indices)
    mantissas = (first ^ second) >> 9
    return mantissas.astype(jnp.float32) * 2.0**-23


def kept_by_dropout(
    shape: tuple[int, ...], rate: float, key: jax.Array, rows: UInt32[Array, "... 1"] | None = None
) -> Bool[Array, "... width"]:
    """A block of a larger array gets that array's mask, if given its slice of `row_numbers`."""
    salts = jax.random.bits(key, (2,), jnp.uint32)
    rows = _in_whole_batch(row_numbers(shape), key) if rows is None else rows
    columns = jnp.arange(shape[-1], dtype=jnp.uint32)
    draws = _scramble(_scramble(rows ^ salts[0]) + _scramble(columns ^ salts[1]))
    return draws >= jnp.uint32(int(rate * 2**32))


def drop(
    x: Float[Array, "... width"],
    rate: float,
    key: jax.Array,
    rows: UInt32[Array, "... 1"] | None = None,
) -> Float[Array, "... width"]:
    return jnp.where(kept_by_dropout(x.shape, rate, key, rows), x / (1 - rate), 0)


def dropout(module: nn.Module, x: Array, rate: float, deterministic: bool) -> Array:
    """Drop from `x` with the next key of the module's "dropout" stream."""
    return x if deterministic or not rate else drop(x, rate, module.make_rng("dropout"))


def shared_dropout(module: nn.Module, x: Array, rate: float, deterministic: bool) -> Array:
    """Dropout on an array that the whole batch shares, so that every device has the same mask."""
    if deterministic or not rate:
        return x
    return drop(x, rate, module.make_rng("dropout"), _count_rows(x.shape))


def variational_dropout(
    module: nn.Module, x: Float[Array, "batch time width"], rate: float, deterministic: bool
) -> Float[Array, "batch time width"]:
    """Each row loses the same units at every step."""
    return x * dropout(module, jnp.ones((len(x), 1, x.shape[-1]), x.dtype), rate, deterministic)
