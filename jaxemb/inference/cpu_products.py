"""Inference on a CPU, which is fastest with kernels as (outputs, inputs).

There a product repacks its right side every time, so that had better not be the weights.
"""

import contextlib
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext

from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, Restarts, clip, update_cell
from jaxemb.models.architecture import Params

_FEW_ROWS, _FEW_LANES = 64, 16


def swap_kernels(stack: Params) -> Params:
    """Views of a stack of layers, in the layout that `swapped_kernels` reads."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(1, 2) if leaf.ndim == 3 else leaf, stack)


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """Only a float32 result gets a CPU's bfloat16 instructions."""
    return jnp.dot(left, right.astype(left.dtype), preferred_element_type=jnp.float32)


def _dense(
    call: Callable[..., object],
    args: tuple[jax.Array, ...],
    kwargs: dict[str, object],
    context: InterceptorContext,
) -> object:
    dense = context.module
    if not isinstance(dense, nn.Dense) or context.method_name != "__call__":
        return call(*args, **kwargs)
    weights, shape = dense.variables["params"], args[0].shape
    rows, kernel = args[0].reshape(-1, shape[-1]).astype(dense.dtype), weights["kernel"]
    if len(rows) > _FEW_ROWS:
        product = _product(rows, kernel.astype(dense.dtype).T)
    else:
        barrier = jax.lax.optimization_barrier  # or the compiler undoes the transposes
        product = barrier(_product(kernel.astype(dense.dtype), barrier(rows.T))).T
    return (product.reshape(*shape[:-1], -1) + weights.get("bias", 0)).astype(dense.dtype)


def swapped_kernels() -> contextlib.AbstractContextManager[None]:
    """While tracing, every dense layer takes its kernel to be swapped."""
    return nn.intercept_methods(_dense)


def advance_columns(
    lstm: ProjectedLSTM,
    swapped: Params,
    x: jax.Array,
    state: LSTMState,
    skip: jax.Array,
    restarts: Restarts | None,
) -> tuple[jax.Array, LSTMState]:
    """What `lstm` computes, with each lane as a column."""
    (lanes, steps, width), bias = x.shape, swapped["input"]["bias"][:, None]
    kernel, recurrent, projection = (
        weights.astype(lstm.dtype)
        for weights in (swapped["input"]["kernel"], swapped["recurrent"], swapped["projection"])
    )

    # Few lanes wait on reading the weights, so the inputs' product is made once for all steps.
    # For many, its result would outgrow the cache.
    is_few, inputs = lanes <= _FEW_LANES, x.transpose(1, 2, 0)
    if is_few:
        columns = jax.lax.optimization_barrier(x.transpose(2, 1, 0).reshape(width, -1))
        inputs = _product(kernel, columns).reshape(-1, steps, lanes).swapaxes(0, 1)

    def step(
        old: LSTMState, now: tuple[jax.Array, jax.Array | None]
    ) -> tuple[LSTMState, jax.Array]:
        given, restart = now
        if restarts and restart is not None:
            old = jax.tree.map(lambda a, b: jnp.where(restart, a.T, b), restarts.state, old)
        gates = (given if is_few else _product(kernel, given)) + _product(recurrent, old.output)
        cell, hidden = update_cell(gates + bias, old.cell, lstm.cell_clip, axis=0)
        output = clip(_product(projection, hidden), lstm.projection_clip)
        return LSTMState(cell, output), output

    by_step = inputs, restarts.at.T if restarts else None
    state, outputs = jax.lax.scan(step, jax.tree.map(jnp.transpose, state), by_step)
    return outputs.transpose(2, 0, 1) + jnp.where(skip, x, 0), jax.tree.map(jnp.transpose, state)
