"""Reducing stretches of one call's outputs to a vector each.

On a CPU, NumPy reads the outputs in place and nothing more is compiled. An accelerator reduces
them itself, so that only the wanted vectors cross to the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxemb.devices import sharding
from jaxemb.inference.options import Combine

Outputs = Sequence[Float[Array, "rows length width"]]
"""Of one call: an array for each layer that was asked for."""
Vectors = Float[np.ndarray, "layers rows dim"]
A = TypeVar("A", np.ndarray, jax.Array)

# A device gives one of these numbers of vectors, or a multiple of the last, so few shapes compile.
_SLOTS = (32, 128, 512, 1024, 2048)


class Parts(NamedTuple):
    """Stretches of a call's rows, ordered by row. They may overlap, as words may share a piece."""

    rows: Int[np.ndarray, "parts"]
    starts: Int[np.ndarray, "parts"]
    lengths: Int[np.ndarray, "parts"]
    divisors: Float[np.ndarray, "parts"]


def fold_layers(vectors: A, combine: Combine | None) -> A:
    """The first axis is that of the layers. If they are combined, its size becomes 1."""
    if combine == "concat":
        layers, rows, dim = vectors.shape
        return vectors.swapaxes(0, 1).reshape(1, rows, layers * dim)
    if combine == "mean":
        return vectors.mean(axis=0, keepdims=True)
    return vectors.sum(axis=0, keepdims=True) if combine else vectors


def reduce_on_host(
    outputs: Outputs, parts: Parts, is_max: bool, combine: Combine | None
) -> Callable[[], Vectors]:
    """Each part's maximum, or its sum over its divisor. The function returned waits for them."""

    def fetch() -> Vectors:
        states = np.stack(outputs, dtype=np.float32)
        vectors = states[:, parts.rows, parts.starts]
        reduce = np.maximum.reduce if is_max else np.add.reduce
        # Most words are one piece, and are already done.
        rest = np.flatnonzero((parts.lengths > 1) | (parts.divisors != 1))
        others = (values[rest].tolist() for values in parts)
        for part, row, start, length, divisor in zip(rest.tolist(), *others, strict=True):
            vector = reduce(states[:, row, start : start + length], axis=1, out=vectors[:, part])
            vector /= divisor
        return fold_layers(vectors, combine)

    return fetch


def reduce_on_devices(
    mesh: Mesh, outputs: Outputs, parts: Parts, is_max: bool, combine: Combine | None
) -> Callable[[], Vectors]:
    """As `reduce_on_host`. Each device reduces its own rows, and starts to send the result."""
    rows, length, _ = outputs[0].shape
    device, row = np.divmod(parts.rows, rows // mesh.size)
    slot = np.arange(len(device)) - np.searchsorted(device, device)
    needed = slot.max() + 1
    slots = next((n for n in _SLOTS if n >= needed), -(-needed // _SLOTS[-1]) * _SLOTS[-1])

    def by_device(values: np.ndarray, dtype: type) -> jax.Array:
        table = np.ones((mesh.size, slots), dtype)
        table[device, slot] = values
        return jax.device_put(table, sharding.by_rows(mesh))

    reduced = reduce_parts(
        list(outputs),
        by_device(row * length + parts.starts, np.int32),
        by_device(parts.lengths, np.int32),
        by_device(parts.divisors, np.float32),
        np.int32(parts.lengths.max()),
        is_max,
        combine,
    )
    reduced.copy_to_host_async()
    if mesh.size == 1:  # the parts are the first slots, and need no copy
        return lambda: np.asarray(reduced)[0, :, :needed]
    return lambda: np.asarray(reduced).swapaxes(0, 1)[:, device, slot]


@functools.partial(sharding.jit, static_argnums=(5, 6))
def reduce_parts(
    outputs: Outputs,
    starts: Int[Array, "devices slots"],
    lengths: Int[Array, "devices slots"],
    divisors: Float[Array, "devices slots"],
    longest: Int[Array, ""],
    is_max: bool,
    combine: Combine | None,
) -> Float[Array, "devices layers slots width"]:
    """Takes one pass for each bit of the longest part's length.

    After k passes, entry i of the table covers the 2**k tokens from i on, and a part takes such an
    entry for each bit that is set in its length. Unlike a scatter, this adds in a fixed order, so
    a GPU gives the same bytes on every run.
    """
    merge = jnp.maximum if is_max else jnp.add

    def on_one_device(states: Array, starts: Array, lengths: Array, divisors: Array) -> Array:
        def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            span, table, vectors, at = carry
            takes = ((lengths - 1) & span) > 0  # the first token is already in `vectors`
            vectors = jnp.where(takes[:, None], merge(vectors, table[:, at]), vectors)
            table = merge(table, jnp.roll(table, -span, axis=1))
            return 2 * span, table, vectors, at + takes * span

        first: tuple[Array, ...] = (jnp.int32(1), states, states[:, starts], starts + 1)
        vectors = jax.lax.while_loop(lambda carry: carry[0] < longest, double, first)[2]
        return fold_layers(vectors / divisors[:, None], combine)

    by_device = [states.reshape(len(starts), -1, states.shape[-1]) for states in outputs]
    stacked = jnp.stack(by_device, axis=1, dtype=jnp.float32)
    return jax.vmap(on_one_device)(stacked, starts, lengths, divisors)
