"""Choosing the attention kernel to train with."""

import contextlib
import math
from collections.abc import Sequence

from jax.sharding import Mesh

from jaxemb.devices import sharding
from jaxemb.errors import ConfigError
from jaxemb.layers.fused_attention import FUSED_LENGTH_STEP
from jaxemb.models.architecture import ModelModule
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.registry import build_module
from jaxemb.training.job_config import LoopConfig

# Splash attention pays where plain attention's scores would outgrow a TPU's fast memory.
_MIN_FUSED_LENGTH = {"tpu": 1024, "gpu": FUSED_LENGTH_STEP}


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
    platform = sharding.platform(mesh)
    min_length = _MIN_FUSED_LENGTH.get(platform, math.inf)
    lengths_suit = lengths and all(n >= min_length and n % FUSED_LENGTH_STEP == 0 for n in lengths)
    # cuDNN would take a window as a dense mask, which is slower than the reference's chunks.
    needs_mask = platform == "gpu" and model.traits().has_windows
    if train.attention == "auto" and lengths_suit and not has_dropout and not needs_mask:
        with contextlib.suppress(ConfigError):  # The kernel may not support this model or GPU.
            return build_module(model, train.dtype, fused_on=mesh)
    return build_module(model, train.dtype)
