"""ELMo's LSTM for inference on a CPU, where matmuls are fastest with the weights on the left."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxemb.layers.dense import cpu_matmul
from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, Restarts, clip, update_cell

_FEW_ROWS = 16


def run_transposed(
    lstm: ProjectedLSTM,
    params: dict,
    x: Float[Array, "rows steps width"],
    state: LSTMState,
    skip: Bool[Array, ""],
    restarts: Restarts | None,
) -> tuple[Float[Array, "rows steps width"], LSTMState]:
    """What `lstm` computes, from transposed kernels, with each row of the batch as a column."""
    rows, steps, width = x.shape
    bias = params["input"]["bias"][:, None]
    kernel = params["input"]["kernel"].astype(lstm.dtype)
    recurrent = params["recurrent"].astype(lstm.dtype)
    projection = params["projection"].astype(lstm.dtype)

    # Few rows wait on reading the weights, so their inputs' matmul is done once for all steps.
    # For many rows, its result would outgrow the cache.
    projects_first = rows <= _FEW_ROWS
    if projects_first:
        columns = jax.lax.optimization_barrier(x.transpose(2, 1, 0).reshape(width, -1))
        inputs = cpu_matmul(kernel, columns).reshape(-1, steps, rows).swapaxes(0, 1)
    else:
        inputs = x.transpose(1, 2, 0)

    def step(previous: LSTMState, now: tuple[Array, Array | None]) -> tuple[LSTMState, Array]:
        step_input, is_restart = now
        if restarts and is_restart is not None:
            previous = jax.tree.map(
                lambda first, old: jnp.where(is_restart, first.T, old), restarts.state, previous
            )
        gates = step_input if projects_first else cpu_matmul(kernel, step_input)
        gates += cpu_matmul(recurrent, previous.output)
        cell, hidden = update_cell(gates + bias, previous.cell, lstm.cell_clip, axis=0)
        output = clip(cpu_matmul(projection, hidden), lstm.projection_clip)
        return LSTMState(cell, output), output

    by_step = inputs, restarts.at.T if restarts else None
    state, outputs = jax.lax.scan(step, jax.tree.map(jnp.transpose, state), by_step)
    outputs = outputs.transpose(2, 0, 1) + jnp.where(skip, x, 0)
    return outputs, jax.tree.map(jnp.transpose, state)
