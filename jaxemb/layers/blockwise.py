"""Working through a long axis a block at a time, so that only one block's activations exist."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree


def map_blocks(function: Callable[..., Array], block_size: int, *inputs: PyTree[Array]) -> Array:
    """`function(*inputs)`, for a function that treats each index of the second axis by itself.

    The first axis stays whole, since it is the one that is sharded. The backward pass
    rematerializes each block.
    """
    rows, length = jax.tree.leaves(inputs)[0].shape[:2]
    if length <= block_size:
        return function(*inputs)
    count = math.ceil(length / block_size)
    size = math.ceil(length / count)

    def split(array: Array) -> Array:
        padding = [(0, 0)] * array.ndim
        padding[1] = (0, count * size - length)
        blocks = jnp.pad(array, padding).reshape(rows, count, size, *array.shape[2:])
        return blocks.swapaxes(0, 1)

    rematerialized = jax.checkpoint(function, prevent_cse=False)
    results = jax.lax.map(lambda block: rematerialized(*block), jax.tree.map(split, inputs))
    joined = results.swapaxes(0, 1).reshape(rows, count * size, *results.shape[3:])
    return joined[:, :length]
