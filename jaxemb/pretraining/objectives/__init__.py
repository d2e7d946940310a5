"""The ways to pre-train a model. Each is batches and a loss; the step and the loop are shared."""

from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxemb.cluster.sharding import on_each_device, platform
from jaxemb.errors import ConfigError
from jaxemb.layers.attention import FUSED_LENGTH_STEP, Kernel, fused_kernel
from jaxemb.models.elmo import Elmo, ElmoConfig
from jaxemb.models.encoder import Encoder, EncoderConfig
from jaxemb.pretraining.objectives.base import Objective
from jaxemb.pretraining.objectives.bilm import BiLM
from jaxemb.pretraining.objectives.causal_lm import CausalLM
from jaxemb.pretraining.objectives.distillation import Distillation
from jaxemb.pretraining.objectives.masked_lm import MaskedLM
from jaxemb.pretraining.objectives.replaced_tokens import ReplacedTokens
from jaxemb.pretraining.settings import (
    BiLMConfig,
    CausalLMConfig,
    DistillationConfig,
    ReplacedTokensConfig,
    RunConfig,
)


def make_objective(config: RunConfig, vocab_size: int, mesh: Mesh) -> Objective:
    model, objective = config.model, config.objective
    options: dict[str, Any] = {"dtype": jnp.dtype(config.train.dtype), "remat": config.train.remat}
    is_fused = config.train.attention == "fused"
    if isinstance(objective, BiLMConfig):
        assert isinstance(model, ElmoConfig)
        if is_fused:
            raise ConfigError("train.attention is 'fused', but ELMo has no attention.")
        return BiLM(objective, Elmo(model, **options), vocab_size)
    assert isinstance(model, EncoderConfig)
    longest = max(phase.length for phase in config.phases)
    if longest > model.max_length:
        raise ConfigError(
            f"Rows of {longest} pieces (data.length or train.phases) are longer than the"
            f" {model.max_length} that the model has positions for (model.num_positions)."
        )
    if is_fused and any(phase.length % FUSED_LENGTH_STEP for phase in config.phases):
        raise ConfigError(f"Fused attention needs lengths that {FUSED_LENGTH_STEP} divides.")
    kernel = fused_attention(model, config.train.dtype, mesh) if is_fused else None
    encoder = Encoder(model, attention_kernel=kernel, **options)
    if model.causal != isinstance(objective, CausalLMConfig):
        needed = "false" if model.causal else "true"
        raise ConfigError(f"The objective '{objective.name}' needs model.causal={needed}.")
    match objective:
        case CausalLMConfig():
            return CausalLM(encoder)
        case ReplacedTokensConfig():
            return ReplacedTokens(objective, encoder)
        case DistillationConfig():
            return Distillation(objective, encoder, longest)
        case _:
            return MaskedLM(objective, encoder)


def fused_attention(model: EncoderConfig, dtype: str, mesh: Mesh) -> Kernel:
    if model.attention_dropout:
        raise ConfigError("Fused attention has no dropout. Set model.attention_dropout=0.")
    depth = model.width // model.num_heads
    return on_each_device(fused_kernel(platform(mesh), dtype, depth, model.causal), mesh)
