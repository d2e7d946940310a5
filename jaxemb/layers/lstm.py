"""LSTM layers: a plain one, and ELMo's, which is projected and clipped. One recurrence runs both.

The gates lie in TensorFlow's order: input, candidate, forget, output. One is added to the forget
gate, so that a new layer starts by remembering.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxemb.layers.dense import Dense, einsum
from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout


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


class _Weights(NamedTuple):
    recurrent: Float[Array, "width gates"]
    projection: Float[Array, "cell width"] | None = None


class _Sequence(NamedTuple):
    """What the recurrence is given, other than its weights. Time is the first axis."""

    to_gates: Float[Array, "time batch gates"]
    to_output: Float[Array, "time batch width"] | None
    """Zeros, added before the output is clipped. Their gradient gives that of the projection."""
    first: LSTMState
    restart: LSTMState | None


class _Switches(NamedTuple):
    live: Bool[Array, "time batch"] | None
    restarts: Bool[Array, "time batch"] | None


_Clips = tuple[float | None, float | None]
_Result = tuple[Float[Array, "time batch width"], LSTMState]


def _product(rows: Array, kernel: Array) -> Array:
    return einsum("...i,io->...o", rows, kernel, jnp.float32)


def _scan(
    clips: _Clips, weights: _Weights, switches: _Switches, given: _Sequence
) -> tuple[_Result, tuple[Array, Array | None]]:
    """The outputs and the last state, and also the rows that each of the weights multiplied."""
    dtype = weights.recurrent.dtype
    kept = jax.checkpoint_policies.save_only_these_names("product")

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=kept)
    def step(
        old: LSTMState, now: tuple[Array, Array | None, _Switches]
    ) -> tuple[LSTMState, tuple[Array, Array, Array | None]]:
        to_gates, to_output, (live, restarts) = now
        if given.restart and restarts is not None:
            old = _choose(restarts, given.restart, old)
        previous = old.output.astype(dtype)
        gates = to_gates + _product(previous, weights.recurrent)
        if weights.projection is None or to_output is None:
            cell, output = update_cell(checkpoint_name(gates, "product"), old.cell, clips[0], -1)
            hidden = None
        else:
            # A projected cell is wide, so its gates wait for the backward pass in the short type.
            gates = checkpoint_name(gates.astype(dtype), "product").astype(jnp.float32)
            cell, hidden = update_cell(gates, old.cell, clips[0], axis=-1)
            hidden = hidden.astype(dtype)
            output = checkpoint_name(to_output + _product(hidden, weights.projection), "product")
        new = LSTMState(cell, clip(output, clips[1]))
        return (new if live is None else _choose(live, new, old)), (new.output, previous, hidden)

    by_time = given.to_gates, given.to_output, switches
    last, (outputs, previous, hidden) = jax.lax.scan(step, given.first, by_time)
    return (outputs, last), (previous, hidden)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _recur(clips: _Clips, weights: _Weights, switches: _Switches, given: _Sequence) -> _Result:
    return _scan(clips, weights, switches, given)[0]


@_recur.defjvp
def _recur_jvp(
    clips: _Clips,
    primals: tuple[_Weights, _Switches, _Sequence],
    tangents: tuple[_Weights, _Switches, _Sequence],
) -> tuple[_Result, _Result]:
    """A change in the weights acts as a change in what is added to their products.

    So each weight's gradient is one large product after the loop, not a small one at every step.
    """
    (weights, switches, given), (of_weights, _, of_given) = primals, tangents
    run = functools.partial(_scan, clips, weights, switches)
    result, linear, (previous, hidden) = jax.linearize(run, given, has_aux=True)
    through_gates = einsum("tbi,io->tbo", previous, of_weights.recurrent)
    of_given = of_given._replace(to_gates=of_given.to_gates + through_gates)
    if of_weights.projection is not None and of_given.to_output is not None:
        through_output = _product(hidden, of_weights.projection)
        of_given = of_given._replace(to_output=of_given.to_output + through_output)
    return result, linear(of_given)


def _run(
    weights: _Weights,
    to_gates: Float[Array, "time batch gates"],
    state: LSTMState,
    mask: Bool[Array, "batch time"] | None,
    restarts: Restarts | None,
    clips: _Clips = (None, None),
) -> tuple[Float[Array, "batch time width"], LSTMState]:
    """The recurrence. The input's share of the gates does not wait for it: one large product."""
    shape = len(to_gates), *state.output.shape
    to_output = None if weights.projection is None else jnp.zeros(shape, jnp.float32)
    given = _Sequence(to_gates, to_output, state, restarts.state if restarts else None)
    switches = jax.tree.map(jnp.transpose, _Switches(mask, restarts.at if restarts else None))
    outputs, state = _recur(clips, weights, switches, given)
    return outputs.swapaxes(0, 1), state


class ProjectedLSTM(nn.Module):
    cell_width: int
    cell_clip: float | None
    projection_clip: float | None
    dtype: DTypeLike = jnp.float32
    layout: Layout = Layout()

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
        recurrent = self.param("recurrent", gate_init, (width, num_gates))
        projection = self.param(
            "projection", nn.initializers.glorot_uniform(), (self.cell_width, width)
        )
        weights = _Weights(recurrent.astype(self.dtype), projection.astype(self.dtype))
        dense = Dense(
            num_gates, dtype=self.dtype, kernel_init=gate_init, layout=self.layout, name="input"
        )
        to_gates = dense(x)
        clips = self.cell_clip, self.projection_clip
        outputs, state = _run(weights, to_gates.swapaxes(0, 1), state, mask, restarts, clips)
        return outputs + jnp.where(skip, x, 0), state


class PlainLSTM(nn.Module):
    """Without a projection. `dtype` is that of the products; states and outputs stay float32."""

    width: int
    dtype: DTypeLike = jnp.float32
    weight_dropout: float = 0.0
    """Of the recurrent weights, with one mask for a whole call (DropConnect)."""
    layout: Layout = Layout()

    def setup(self) -> None:
        shape = self.width, 4 * self.width
        self.recurrent = self.param("recurrent", nn.initializers.glorot_uniform(), shape)
        self.input = Dense(4 * self.width, dtype=self.dtype, layout=self.layout)

    def __call__(
        self,
        x: Float[Array, "batch time inputs"],
        state: LSTMState | None = None,
        *,
        mask: Bool[Array, "batch time"] | None = None,
        segment_ids: Int[Array, "batch time"] | None = None,
        deterministic: bool = True,
    ) -> tuple[Float[Array, "batch time width"], LSTMState]:
        """The outputs and the last state. The first state is zeros unless given.

        Where `mask` is off, the state rests. Where `segment_ids` change, it returns to zeros.
        """
        zeros, restarts = LSTMState(*jnp.zeros((2, len(x), self.width))), None
        if segment_ids is not None:
            changes = jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0
            restarts = Restarts(changes, zeros)
        recurrent = dropout(self, self.recurrent, self.weight_dropout, deterministic)
        weights = _Weights(recurrent.astype(self.dtype))
        return _run(weights, self.input(x.swapaxes(0, 1)), state or zeros, mask, restarts)

    def step(self, x: Float[Array, "batch inputs"], state: LSTMState) -> LSTMState:
        """One step, for a decoder whose next input depends on this output. No weight is dropped."""
        previous, recurrent = state.output.astype(self.dtype), self.recurrent.astype(self.dtype)
        gates = self.input(x) + _product(previous, recurrent)
        return LSTMState(*update_cell(gates, state.cell, None, axis=-1))
