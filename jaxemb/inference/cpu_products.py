"""Dense layers for inference on a CPU, which is fastest with kernels as (outputs, inputs)."""

import contextlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from jaxemb.models.base import Params

_FEW_ROWS = 64


def swap_kernels(stack: Params) -> Params:
    """Views of a stack of layers, in the layout that `swapped_kernels` reads."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(1, 2) if leaf.ndim == 3 else leaf, stack)


def _dense(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    dense = context.module
    if not isinstance(dense, nn.Dense) or context.method_name != "__call__":
        return call(*args, **kwargs)
    weights, shape = dense.variables["params"], args[0].shape
    rows, kernel, bias = (
        array.astype(dense.dtype)
        for array in (args[0].reshape(-1, shape[-1]), weights["kernel"], weights["bias"])
    )
    if len(rows) > _FEW_ROWS:
        product = rows @ kernel.T
    else:
        # A product repacks its right side, so that had better be the small one. The barriers
        # stop the compiler from undoing the transposes.
        barrier = jax.lax.optimization_barrier
        product = barrier(kernel @ barrier(rows.T)).T
    return product.reshape(*shape[:-1], -1) + bias


def swapped_kernels() -> contextlib.AbstractContextManager[Any]:
    """While tracing, every dense layer takes its kernel to be swapped."""
    return nn.intercept_methods(_dense)
