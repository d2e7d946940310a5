"""Muon (Jordan et al., 2024): momentum, with each matrix of a Transformer's layers orthogonalized.

Updates are scaled to the size of Adam's (Liu et al., 2025), so one learning rate and one weight
decay serve both.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxemb.errors import ConfigError
from jaxemb.layers.dense import einsum, split_columns
from jaxemb.training import layer_stacks

Matrices = Float[Array, "... rows columns"]

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = 3.4445, -4.775, 2.0315
_SIZE_OF_ADAMS_UPDATES = 0.2  # This is their root mean square, roughly.
_SUBLAYERS = {"attention", "mlp_in", "mlp_out"}


def scale_by_muon(
    for_the_rest: optax.GradientTransformation, dtype: DTypeLike
) -> optax.GradientTransformation:
    """Embeddings, norms, biases and heads take `for_the_rest`. `dtype` is that of the matmuls."""
    muon = optax.chain(
        optax.trace(_MOMENTUM, nesterov=True),
        optax.stateless(lambda momenta, _: _orthogonalize_kernels(momenta, dtype)),
    )
    return optax.partition({"muon": muon, "rest": for_the_rest}, _labels)


def _labels(params: optax.Params) -> optax.Params:
    def label(path: KeyPath, _: Array) -> str:
        names = layer_stacks.path_names(path)
        is_in_block = "layers" in names and not _SUBLAYERS.isdisjoint(names)
        return "muon" if is_in_block and names[-1] == "kernel" else "rest"

    # An unstacked kernel gets one label, so that the state can be unstacked like the parameters.
    labels = jax.tree.map_with_path(label, jax.eval_shape(layer_stacks.stack, params))
    if "muon" not in jax.tree.leaves(labels):
        raise ConfigError(
            "Muon is for the layers of a Transformer, and this run trains none."
            " Use optimizer.name=adamw."
        )
    return labels


def _orthogonalize_kernels(momenta: optax.Updates, dtype: DTypeLike) -> optax.Updates:
    """All layers go at once, and a kernel that holds several matrices is taken apart."""
    stacked = layer_stacks.stack(momenta)
    shapes = {
        tuple(layer_stacks.path_names(path)): kernel.shape
        for path, kernel in jax.tree.leaves_with_path(stacked)
    }

    def widths_of_parts(path: KeyPath, kernel: Matrices) -> list[int]:
        """The layer that comes next has as many inputs as the first part has outputs."""
        *block, dense, name = layer_stacks.path_names(path)
        total = kernel.shape[-1]
        if dense == "mlp_in":
            hidden = shapes[*block, "mlp_out", name][-2]
            return [hidden] * (total // hidden)
        if dense == "qkv":
            queries = shapes[*block, "output", name][-2]
            return [queries, (total - queries) // 2, (total - queries) // 2]
        return [total]

    def update(path: KeyPath, kernel: Matrices) -> Matrices:
        parts = split_columns(kernel, widths_of_parts(path, kernel))
        updates: list[Matrices] = []
        for shape, alike in itertools.groupby(parts, jnp.shape):
            scale = _SIZE_OF_ADAMS_UPDATES * math.sqrt(max(shape[-2:]))
            updates.extend(scale * orthogonalize(jnp.stack(list(alike)), dtype))
        return jnp.concatenate(updates, axis=-1)

    updates = jax.tree.map_with_path(update, stacked)
    return layer_stacks.unstack(updates) if layer_stacks.is_unstacked(momenta) else updates


def orthogonalize(matrices: Matrices, dtype: DTypeLike) -> Matrices:
    """Bring each matrix's singular values near 1, by the Newton-Schulz iteration.

    Optax's runs in the momentum's float32, which would take a GPU fifteen times as long.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalize(matrices.mT, dtype).mT
    all_at_once = functools.partial(_newton_schulz, dtype=dtype)

    def one_by_one(matrices: Matrices) -> Matrices:
        """Each then stays in the processor's cache, which saves a third of the time."""
        in_a_row = matrices.reshape(-1, *matrices.shape[-2:])
        return jax.lax.map(all_at_once, in_a_row).reshape(matrices.shape)

    return jax.lax.platform_dependent(matrices, cpu=one_by_one, default=all_at_once)


def _newton_schulz(matrices: Matrices, dtype: DTypeLike) -> Matrices:
    norms = jnp.linalg.norm(matrices, axis=(-2, -1), keepdims=True)
    x = (matrices / jnp.maximum(norms, 1e-12)).astype(dtype)
    a, b, c = _COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = einsum("...ik,...jk->...ij", x, x)
        polynomial = b * gram + c * einsum("...ik,...kj->...ij", gram, gram)
        x = a * x + einsum("...ik,...kj->...ij", polynomial, x)
    return x.astype(matrices.dtype)
