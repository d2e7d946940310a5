"""Choosing the fastest attention kernel and rematerialization policy that fit the devices."""

import math
from collections.abc import Callable

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.devices import sharding
from jaxemb.devices.chips import memory_capacity
from jaxemb.layers.execution import Layout, RematPolicy
from jaxemb.models.architecture import Params
from jaxemb.training.job_config import LoopConfig
from jaxemb.training.loss import Execution

_USABLE_MEMORY = 0.85
_MARGIN = 1.5  # times what is kept, for the arrays that one layer is working on


def bytes_on_a_device(arrays: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(
        leaf.dtype.itemsize * math.prod(leaf.sharding.shard_shape(leaf.shape))
        for leaf in jax.tree.leaves(arrays)
    )


def kept_for_gradient(
    loss: Callable[[Params], tuple[Array, object]],
    params: Params,
    frozen: Params | None,
    remat: RematPolicy,
) -> list[Array]:
    """What the backward pass is handed, other than the weights.

    Where nothing is recomputed, JAX would list every small step's result. The compiler fuses
    those away, and keeps about as much as the results of the products.
    """
    if remat == "none":
        loss = jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable)
    weights = set(map(id, jax.tree.leaves((params, frozen))))
    backward = jax.vjp(loss, params, has_aux=True)[1]
    return [array for array in jax.tree.leaves(backward) if id(array) not in weights]


def execution_on(mesh: Mesh, remat: RematPolicy = "save_matmuls") -> Execution:
    """Without rematerialization, the layers are unrolled and their parameters unstacked."""
    unroll = remat == "none"
    layout = Layout(sharding.platform(mesh), sharding.by_rows(mesh), row_major_kernels=unroll)
    return Execution(layout, remat, unroll)


def fastest_execution(
    train: LoopConfig,
    mesh: Mesh,
    activation_bytes: Callable[[Execution], int],
    fixed_bytes: int,
    bytes_to_unroll: float,
) -> Execution:
    """The fastest rematerialization policy that the settings allow and that fits the devices.

    `activation_bytes` gives what a whole batch keeps for its gradient. Each device holds
    `fixed_bytes` beside its share of that, and needs at least `bytes_to_unroll` to unroll.
    """
    policies: list[RematPolicy] = []
    if train.remat is not True:
        # On a CPU, recomputing what lies between matmuls is faster than storing it.
        if sharding.platform(mesh) != "cpu" and bytes_to_unroll < math.inf:
            policies.append("none")
        policies.append("save_matmuls")
    if train.remat is not False:
        policies.append("full")

    *faster, slowest = (execution_on(mesh, remat) for remat in policies)
    for execution in faster:
        activations = activation_bytes(execution) / mesh.size / train.accumulation
        needed = fixed_bytes + _MARGIN * activations
        if execution.unroll:
            needed = max(needed, bytes_to_unroll)
        if needed <= _USABLE_MEMORY * memory_capacity(mesh):
            return execution
    return slowest
