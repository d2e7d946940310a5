"""One layer of ELMo's LSTM: projected, clipped, and scanned over time."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.basic import KEEP_PRODUCTS, Dense, einsum


class LSTMState(NamedTuple):
    cell: Float[Array, "batch ... cell"]
    output: Float[Array, "batch ... width"]


class Restarts(NamedTuple):
    """Where sentences begin, when several lie end to end, and the state that each begins in."""

    at: Bool[Array, "batch time"]
    state: LSTMState


def restarts_of(segment_ids: Int[Array, "batch time"], state: LSTMState) -> Restarts:
    """For packed rows, in which each segment begins in `state`."""
    return Restarts(jnp.diff(segment_ids, axis=1, prepend=-1) != 0, state)


def _choose(rows: Bool[Array, "batch"], chosen: LSTMState, other: LSTMState) -> LSTMState:
    return jax.tree.map(lambda a, b: jnp.where(rows[:, None], a, b), chosen, other)


def clip(value: Array, bound: float | None) -> Array:
    return jnp.clip(value, -bound, bound) if bound else value


def update_cell(gates: Array, cell: Array, bound: float | None, axis: int) -> tuple[Array, Array]:
    """The new cell, and what the projection reads of it. Units lie along `axis`."""
    input_gate, candidate, forget_gate, output_gate = jnp.split(gates, 4, axis=axis)
    cell = nn.sigmoid(input_gate) * jnp.tanh(candidate) + nn.sigmoid(forget_gate + 1) * cell
    cell = clip(cell, bound)
    return cell, nn.sigmoid(output_gate) * jnp.tanh(cell)


class ProjectedLSTM(nn.Module):
    cell_width: int
    cell_clip: float | None
    projection_clip: float | None
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "batch time width"],
        state: LSTMState,
        skip: Bool[Array, ""] | bool,
        mask: Bool[Array, "batch time"] | None = None,
        restarts: Restarts | None = None,
    ) -> tuple[Float[Array, "batch time width"], LSTMState]:
        """With `skip`, the input is added to the output. Where `mask` is off, the state rests."""
        width, num_gates = x.shape[-1], 4 * self.cell_width
        # Glorot's bound for the input and recurrent kernels taken as one, as in the original.
        gate_init = nn.initializers.variance_scaling(
            (width + num_gates) / (2 * width + num_gates), "fan_avg", "uniform"
        )
        recurrent = self.param("recurrent", gate_init, (width, num_gates)).astype(self.dtype)
        projection = self.param(
            "projection", nn.initializers.glorot_uniform(), (self.cell_width, width)
        ).astype(self.dtype)

        def product(rows: Array, kernel: Array) -> Array:
            rows = rows.astype(self.dtype)
            return einsum("bi,io->bo", rows, kernel, preferred_element_type=jnp.float32)

        @functools.partial(jax.checkpoint, prevent_cse=False, policy=KEEP_PRODUCTS)
        def step(old: LSTMState, inputs: Any) -> tuple[LSTMState, Array]:
            from_input, live, restart = inputs
            if restarts:
                old = _choose(restart, restarts.state, old)
            gates = from_input + product(old.output, recurrent)
            cell, hidden = update_cell(gates, old.cell, self.cell_clip, axis=-1)
            new = LSTMState(cell, clip(product(hidden, projection), self.projection_clip))
            return (new if live is None else _choose(live, new, old)), new.output

        # The input's share of the gates does not wait for the recurrence: one large product.
        from_inputs = Dense(num_gates, dtype=self.dtype, kernel_init=gate_init, name="input")(x)
        by_row = (from_inputs, mask, restarts.at if restarts else None)
        state, outputs = jax.lax.scan(step, state, jax.tree.map(lambda a: a.swapaxes(0, 1), by_row))
        return outputs.swapaxes(0, 1) + jnp.where(skip, x, 0), state
