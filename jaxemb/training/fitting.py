"""Choosing the fastest attention and recomputation that suit a model and fit the devices."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import get_args

import flax.linen as nn
import jax
from jax.sharding import Mesh
from jaxtyping import PyTree

from jaxemb.cluster import sharding
from jaxemb.cluster.chips import memory_capacity
from jaxemb.errors import ConfigError
from jaxemb.layers.arrangement import Arrangement, Recomputed, arranged
from jaxemb.layers.attention import FUSED_LENGTH_STEP
from jaxemb.models.base import ModelConfig
from jaxemb.models.registry import build_module
from jaxemb.training.settings import LoopConfig

# Splash attention pays where plain attention's scores would outgrow a TPU's fast memory.
_LEAST_FUSED_LENGTH = {"tpu": 1024, "gpu": FUSED_LENGTH_STEP}
_USABLE_MEMORY = 0.75  # the rest is for the compiler's working arrays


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
    if train.attention == "auto" and suits and not has_dropout:
        with contextlib.suppress(ConfigError):  # the kernel is not for this model or this card
            return build_module(model, train.dtype, remat, mesh)
    return build_module(model, train.dtype, remat)


def bytes_on_a_device(arrays: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(
        leaf.dtype.itemsize * math.prod(leaf.sharding.shard_shape(leaf.shape))
        for leaf in jax.tree.leaves(arrays)
    )


def fastest_arrangement(
    train: LoopConfig, mesh: Mesh, count_kept: Callable[[], int], state_bytes: int
) -> Arrangement:
    """The first that fits beside a state of that many bytes on each device.

    `count_kept` gives the bytes that the loss of a whole batch keeps for its gradient. They are
    counted before the compiler fuses anything, which errs on the safe side.
    """
    platform = sharding.platform(mesh)
    if train.remat is True:
        return Arrangement(platform, "layers")
    if platform == "cpu":  # where recomputing between products is quicker than storing
        return Arrangement(platform)
    room = _USABLE_MEMORY * memory_capacity(mesh) - state_bytes
    *faster, last = get_args(Recomputed)[: 3 if train.remat == "auto" else 2]
    for recomputed in faster:
        with arranged(Arrangement(platform, recomputed)):
            needed = count_kept() / mesh.size / train.accumulation
        # To save the state of unrolled layers, a stacked copy is made.
        if max(needed, state_bytes * (recomputed == "nothing")) <= room:
            return Arrangement(platform, recomputed)
    return Arrangement(platform, last)
