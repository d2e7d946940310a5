"""Choosing the fastest attention and recomputation that suit a model and fit the devices."""

import contextlib
import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.devices import sharding
from jaxemb.devices.chips import memory_capacity
from jaxemb.errors import ConfigError
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.layers.execution import Arrangement, Recomputed, arranged, arrangement
from jaxemb.models.architecture import ModelConfig, Params
from jaxemb.models.registry import build_module
from jaxemb.training.job_config import LoopConfig

# Splash attention pays where plain attention's scores would outgrow a TPU's fast memory.
_LEAST_FUSED_LENGTH = {"tpu": 1024, "gpu": FUSED_LENGTH_STEP}
_USABLE_MEMORY = 0.85
_MARGIN = 1.5  # times what is kept, for the arrays that one layer is working on


def module_to_train(
    model: ModelConfig, train: LoopConfig, mesh: Mesh, lengths: Sequence[int] = ()
) -> nn.Module:
    """`lengths` are those of the rows, if they are known."""
    has_dropout, remat = model.dropouts().get("attention_dropout"), train.remat is True
    if train.attention == "fused":
        if has_dropout:
            raise ConfigError(
                "Fused attention has no dropout. Set model.attention_dropout=0, or for a task,"
                " task.dropout=0."
            )
        return build_module(model, train.dtype, remat, mesh)
    least = _LEAST_FUSED_LENGTH.get(sharding.platform(mesh), math.inf)
    suits = lengths and all(n >= least and n % FUSED_LENGTH_STEP == 0 for n in lengths)
    # cuDNN would take a window as a dense mask, which is dearer than the reference's chunks.
    needs_mask = sharding.platform(mesh) == "gpu" and model.traits().has_windows
    if train.attention == "auto" and suits and not has_dropout and not needs_mask:
        with contextlib.suppress(ConfigError):  # the kernel is not for this model or this card
            return build_module(model, train.dtype, remat, mesh)
    return build_module(model, train.dtype, remat)


def bytes_on_a_device(arrays: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(
        leaf.dtype.itemsize * math.prod(leaf.sharding.shard_shape(leaf.shape))
        for leaf in jax.tree.leaves(arrays)
    )


def kept_for_gradient(
    loss: Callable[[Params], tuple[Array, object]], params: Params, frozen: Params | None
) -> list[Array]:
    """What the backward pass is handed, other than the weights.

    Where nothing is recomputed, JAX would list every small step's result. The compiler fuses
    those away, and keeps about as much as the results of the products.
    """
    if arrangement().recomputed == "nothing":
        loss = jax.checkpoint(loss, policy=jax.checkpoint_policies.dots_saveable)
    weights = set(map(id, jax.tree.leaves((params, frozen))))
    backward = jax.vjp(loss, params, has_aux=True)[1]
    return [array for array in jax.tree.leaves(backward) if id(array) not in weights]


def fastest_arrangement(
    train: LoopConfig, mesh: Mesh, count_kept: Callable[[], int], fixed: int, to_unroll: float
) -> Arrangement:
    """The first that fits. All sizes are in bytes.

    `count_kept` gives what a whole batch keeps for its gradient. Each device holds `fixed` beside
    its share of that, and needs at least `to_unroll` for unrolled layers.
    """
    platform = sharding.platform(mesh)
    allowed: dict[Recomputed, bool] = {
        # On a CPU, recomputing between products is quicker than storing.
        "nothing": train.remat is not True and platform != "cpu" and to_unroll < math.inf,
        "between products": train.remat is not True,
        "layers": train.remat is not False,
    }
    *faster, last = (name for name, is_allowed in allowed.items() if is_allowed)
    for recomputed in faster:
        with arranged(Arrangement(platform, recomputed)):
            needed = fixed + _MARGIN * count_kept() / mesh.size / train.accumulation
        needed = max(needed, to_unroll) if recomputed == "nothing" else needed
        if needed <= _USABLE_MEMORY * memory_capacity(mesh):
            return Arrangement(platform, recomputed)
    return Arrangement(platform, last)
