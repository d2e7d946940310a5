"""Choosing the fastest attention kernel and rematerialization policy that fit the devices."""

import contextlib
import math
from collections.abc import Callable, Sequence

import jax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.devices import sharding
from jaxemb.devices.chips import memory_capacity
from jaxemb.errors import ConfigError
from jaxemb.layers.execution import Layout, RematPolicy
from jaxemb.layers.fused_attention import FUSED_LENGTH_STEP
from jaxemb.models.architecture import ModelConfig, ModelModule, Params
from jaxemb.models.registry import build_module
from jaxemb.training.job_config import LoopConfig
from jaxemb.training.loss import Execution

# Splash attention pays where plain attention's scores would outgrow a TPU's fast memory.
_LEAST_FUSED_LENGTH = {"tpu": 1024, "gpu": FUSED_LENGTH_STEP}
_USABLE_MEMORY = 0.85
_MARGIN = 1.5  # times what is kept, for the arrays that one layer is working on


def module_to_train(
    model: ModelConfig, train: LoopConfig, mesh: Mesh, lengths: Sequence[int] = ()
) -> ModelModule:
    """`lengths` are those of the rows, if they are known."""
    has_dropout = model.dropouts().get("attention_dropout")
    if train.attention == "fused":
        if has_dropout:
            raise ConfigError(
                "Fused attention has no dropout. Set model.attention_dropout=0, or for a task,"
                " task.dropout=0."
            )
        return build_module(model, train.dtype, fused_on=mesh)
    least = _LEAST_FUSED_LENGTH.get(sharding.platform(mesh), math.inf)
    suits = lengths and all(n >= least and n % FUSED_LENGTH_STEP == 0 for n in lengths)
    # cuDNN would take a window as a dense mask, which is dearer than the reference's chunks.
    needs_mask = sharding.platform(mesh) == "gpu" and model.traits().has_windows
    if train.attention == "auto" and suits and not has_dropout and not needs_mask:
        with contextlib.suppress(ConfigError):  # the kernel is not for this model or this card
            return build_module(model, train.dtype, fused_on=mesh)
    return build_module(model, train.dtype)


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
