"""Matmuls and the dense layer, set up so that `float32` means float32 on every device."""

import functools
import re
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.experimental.layout as xla_layout
import jax.numpy as jnp
from flax.linen.dtypes import promote_dtype
from jax.lax import Precision
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxemb.layers.basic import Numbers
from jaxemb.layers.execution import Layout
from jaxemb.layers.int8 import Int8Weights, int8_dense

INT8_WEIGHTS = "int8"
"""The parameter that a quantized dense layer has in place of its kernel and bias."""
DENSE_INPUTS = "dense_inputs"
"""The name among a module's intermediates, when those are asked for."""

# By default, TPUs and recent GPUs round the operands of a float32 matmul to fewer bits.
_FLOAT32 = Precision.HIGHEST
# Named, so that it holds in the backward pass too, where a float32 result brings float32 operands.
_BFLOAT16 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32
_FEW_ROWS = 64


def has_bfloat16() -> bool:
    """NVIDIA's cards before Ampere, such as the T4, lack it. XLA then multiplies in float32."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    return not re.fullmatch(r"[1-7]\.\d", capability)


def einsum(
    subscripts: str, left: Array, right: Array, preferred_element_type: DTypeLike | None = None
) -> Array:
    is_bfloat16 = jnp.result_type(left, right) == jnp.bfloat16 and has_bfloat16()
    if is_bfloat16 and preferred_element_type == jnp.float32:
        return _widening_einsum(subscripts, left, right)
    precision = _BFLOAT16 if is_bfloat16 else _FLOAT32
    return jnp.einsum(
        subscripts, left, right, precision=precision, preferred_element_type=preferred_element_type
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _widening_einsum(subscripts: str, left: Array, right: Array) -> Array:
    """From bfloat16 to float32. JAX would write float32 gradients too, only to round them."""
    return jnp.einsum(
        subscripts, left, right, precision=_BFLOAT16, preferred_element_type=jnp.float32
    )


@_widening_einsum.defjvp
def _widening_einsum_jvp(
    subscripts: str, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    _, tangent = jax.jvp(functools.partial(einsum, subscripts), primals, tangents)
    # Without its wrapper, the result is that of a matmul to a rematerialization policy.
    return _widening_einsum.fun(subscripts, *primals), tangent.astype(jnp.float32)


def cpu_matmul(left: Array, right: Array) -> Array:
    """The result is float32, since only that gets a CPU's bfloat16 instructions."""
    return jnp.dot(left, right.astype(left.dtype), preferred_element_type=jnp.float32)


def small_lookup(
    table: Float[Array, "rows width"], ids: Numbers, dtype: DTypeLike, layout: Layout = Layout()
) -> Array:
    """The rows of a small table. A TPU does this much faster as a matmul than as a gather."""
    if layout.is_for("tpu"):
        one_hot = nn.one_hot(ids, len(table), dtype=dtype)
        return einsum("...r,rw->...w", one_hot, table.astype(dtype))
    # Rounded after the lookup, since a row's gradient sums too many terms for bfloat16.
    return table.take(ids, axis=0).astype(dtype)


class Dense(nn.Module):
    """As `nn.Dense`, in the form that suits the layout's platform."""

    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    bias_init: nn.initializers.Initializer = nn.initializers.zeros
    layout: Layout = Layout()

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        if self.has_variable("params", INT8_WEIGHTS):
            weights: Int8Weights = self.get_variable("params", INT8_WEIGHTS)
            return int8_dense(x, weights, x.dtype if self.dtype is None else self.dtype)
        self.sow("intermediates", DENSE_INPUTS, x)
        kernel, bias = self._weights(x.shape[-1])
        return self._project(x, kernel, bias)

    def _weights(self, inputs: int) -> tuple[Array, Array | None]:
        is_transposed = self.layout.transposed_kernels
        shape = (self.features, inputs) if is_transposed else (inputs, self.features)
        kernel = self.param("kernel", self.kernel_init, shape, jnp.float32)
        if not self.use_bias:
            return kernel, None
        return kernel, self.param("bias", self.bias_init, (self.features,), jnp.float32)

    def _project(self, x: Array, kernel: Array, bias: Array | None) -> Array:
        x, kernel = promote_dtype(x, kernel, dtype=self.dtype)
        rows = x.reshape(-1, x.shape[-1])
        if self.layout.transposed_kernels:
            y = _times_transposed(rows, kernel)
        else:
            # With more than two axes, the kernel's gradient would cost a CPU a transposed copy.
            # An accelerator keeps them, so that the result is laid out as the next step needs.
            y = jnp.dot(rows if self.layout.is_for("cpu") else x, kernel, precision=_FLOAT32)
        y = y.reshape(*x.shape[:-1], y.shape[-1])
        if bias is not None:
            y += bias.astype(y.dtype)
        return self.layout.shard_batch(y.astype(x.dtype))


class SplitDense(Dense):
    """One kernel for several results, such as queries, keys and values."""

    widths: tuple[int, ...] = ()
    """Of each result. They add up to `features`."""

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> list[Array]:  # type: ignore[override]
        count = len(self.widths)
        if count == 1 or self.layout.is_for("cpu"):
            return split_columns(super().__call__(x), self.widths)
        # On an accelerator, one matmul's result would be copied apart, and its gradient together.
        kernel, bias = self._weights(x.shape[-1])
        kernels = self._split(kernel)
        biases = [None] * count if bias is None else self._split(bias)
        # cuBLAS can add a matmul's result to an array for free, but XLA asks only if the matmul
        # is the sum's left operand. This copy, which XLA drops, puts the input's gradients so.
        inputs = [jnp.copy(x)] * (count - 1) + [x]
        return [self._project(*each) for each in zip(inputs, kernels, biases, strict=True)]

    def _split(self, weights: Array) -> list[Array]:
        if self.layout.row_major_kernels:
            row_major = xla_layout.Layout(tuple(range(weights.ndim)))
            weights = xla_layout.with_layout_constraint(weights, row_major)
        return split_columns(weights, self.widths)


def split_columns(array: Array, widths: Sequence[int]) -> list[Array]:
    return list(jax.lax.split(array, widths, axis=array.ndim - 1))


def transpose_kernels(stack: dict) -> dict:
    """Views of a stack of layers, for a layout with `transposed_kernels`."""
    return jax.tree.map(lambda leaf: leaf.swapaxes(1, 2) if leaf.ndim == 3 else leaf, stack)


def _times_transposed(rows: Array, kernel: Float[Array, "outputs inputs"]) -> Array:
    """A CPU repacks a matmul's right side each time, so for a few rows that is not the kernel."""
    if len(rows) > _FEW_ROWS:
        return cpu_matmul(rows, kernel.T)
    # Without the barriers, the compiler would undo the transposes.
    columns = jax.lax.optimization_barrier(rows.T)
    return jax.lax.optimization_barrier(cpu_matmul(kernel, columns)).T
