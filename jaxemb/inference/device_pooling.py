"""Pooling on an accelerator, so that only the wanted vectors cross to the host."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.devices import sharding
from jaxemb.inference.options import Combine
from jaxemb.inference.pooling import Outputs, Runs, Vectors, combine_layers

# A device gives one of these numbers of vectors, or a multiple of the last, so few shapes compile.
_SLOTS = (32, 128, 512, 1024, 2048)


class DeviceReduction:
    """Each device reduces the runs in its own rows, and starts to send the result at once."""

    def __init__(self, outputs: Outputs, runs: Runs, is_max: bool, combine: Combine | None):
        mesh = outputs[0].sharding.mesh
        num_rows, length, _ = outputs[0].shape
        self._device, row = np.divmod(runs.rows, num_rows // mesh.size)
        self._slot = np.arange(len(row)) - np.searchsorted(self._device, self._device)
        num_slots = _padded_count(self._slot.max() + 1)

        def by_device(values: np.ndarray, dtype: type) -> jax.Array:
            table = np.ones((mesh.size, num_slots), dtype)
            table[self._device, self._slot] = values
            return jax.device_put(table, sharding.by_rows(mesh))

        self._reduced = reduce_runs(
            list(outputs),
            by_device(row * length + runs.starts, np.int32),
            by_device(runs.lengths, np.int32),
            by_device(runs.divisors, np.float32),
            np.int32(runs.lengths.max()),
            is_max,
            combine,
        )
        self._reduced.copy_to_host_async()

    def result(self) -> Vectors:
        reduced = np.asarray(self._reduced)
        if len(reduced) == 1:  # The runs of a lone device are its first slots, and need no copy.
            return reduced[0, :, : len(self._slot)]
        return reduced.swapaxes(0, 1)[:, self._device, self._slot]


def _padded_count(needed: int) -> int:
    multiple = math.ceil(needed / _SLOTS[-1]) * _SLOTS[-1]
    return next((count for count in _SLOTS if count >= needed), multiple)


@functools.partial(sharding.jit, static_argnums=(5, 6))
def reduce_runs(
    outputs: Outputs,
    starts: Int[Array, "devices slots"],
    lengths: Int[Array, "devices slots"],
    divisors: Float[Array, "devices slots"],
    longest: Int[Array, ""],
    is_max: bool,
    combine: Combine | None,
) -> Float[Array, "devices layers slots width"]:
    """Takes one pass for each bit of the longest run's length.

    After k passes, entry i of the table covers the 2**k tokens from i on, and a run takes such an
    entry for each bit that is set in its length. Unlike a scatter, this adds in a fixed order, so
    a GPU gives the same bytes on every call.
    """
    merge = jnp.maximum if is_max else jnp.add

    def on_one_device(states: Array, starts: Array, lengths: Array, divisors: Array) -> Array:
        def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            span, table, vectors, next_token = carry
            takes = ((lengths - 1) & span) > 0  # The first token is already in `vectors`.
            vectors = jnp.where(takes[:, None], merge(vectors, table[:, next_token]), vectors)
            table = merge(table, jnp.roll(table, -span, axis=1))
            return 2 * span, table, vectors, next_token + takes * span

        first: tuple[Array, ...] = (jnp.int32(1), states, states[:, starts], starts + 1)
        _, _, vectors, _ = jax.lax.while_loop(lambda carry: carry[0] < longest, double, first)
        return combine_layers(vectors / divisors[:, None], combine)

    by_device = [states.reshape(len(starts), -1, states.shape[-1]) for states in outputs]
    stacked = jnp.stack(by_device, axis=1, dtype=jnp.float32)
    return jax.vmap(on_one_device)(stacked, starts, lengths, divisors)
