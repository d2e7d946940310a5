"""Optimizers and their schedules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath

from jaxemb.checkpoint.migrations import Legacy
from jaxemb.training import layer_stacks
from jaxemb.training.job_config import OptimizerConfig, in_steps
from jaxemb.training.layerwise import adam_from_first_steps, by_layer


def decay_start(config: OptimizerConfig, steps: int) -> int:
    warmup = in_steps(config.warmup, steps)
    return (
        max(steps - in_steps(config.decay, steps), warmup) if config.schedule == "wsd" else warmup
    )


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    """A linear rise from `initial_share` of the rate, perhaps a plateau, and a fall."""
    warmup, start = in_steps(config.warmup, steps), decay_start(config, steps)
    depth = 0.0 if config.schedule == "constant" else 1 - config.final_share

    def rate(step: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        # This serves the compiled step, and also the log, which must not use a device.
        numbers = jnp if isinstance(step, jax.Array) else np
        fallen = numbers.clip((step - start) * (1 / max(steps - start, 1)), 0, 1)
        if config.schedule == "cosine":
            fallen = (1 - numbers.cos(np.pi * fallen)) / 2
        risen = config.initial_share + (1 - config.initial_share) * (step / max(warmup, 1))
        share = numbers.where(numbers.less(step, warmup), risen, 1 - depth * fallen)
        return config.learning_rate * share

    return rate


def _is_weight(path: KeyPath) -> bool:
    """Not a bias or a norm. Names must tell, since stacking gives a layer's bias two axes."""
    return layer_stacks.path_names(path)[-1] not in ("bias", "scale")


def _decays(params: optax.Params) -> optax.Params:
    return jax.tree.map_with_path(lambda path, _: _is_weight(path), params)


def _clip(limit: float) -> optax.GradientTransformation:
    """By the global norm, as one factor. Optax's divides each gradient, which stores a copy."""

    def clip(updates: optax.Updates, _params: optax.Params | None) -> optax.Updates:
        return optax.tree.scale(jnp.minimum(limit / optax.tree.norm(updates), 1), updates)

    return optax.stateless(clip)


def _trust_by_matrix(legacy: Legacy) -> optax.GradientTransformation:
    """LAMB's trust ratio, taken for each matrix, and so for each layer of a stack."""
    trust = optax.scale_by_trust_ratio()

    def scale(update: jax.Array, param: jax.Array) -> optax.Updates:
        return trust.update(update, optax.EmptyState(), param)[0]

    def scale_leaf(path: KeyPath, update: jax.Array, param: jax.Array) -> optax.Updates:
        if not _is_weight(path):
            return update
        is_by_row = legacy.trust_ratio_by_row and layer_stacks.is_named_as_stack(path)
        if layer_stacks.is_stack(path, param) or is_by_row:
            return jax.vmap(scale)(update, param)
        return scale(update, param)

    return optax.stateless(
        lambda updates, params: jax.tree.map_with_path(scale_leaf, updates, params)
    )


def rests_without_gradient(config: OptimizerConfig) -> bool:
    """Whether a gradient of zero leaves a parameter and its state as they were."""
    return config.name in ("adagrad", "sgd") and not config.weight_decay


def make_optimizer(
    config: OptimizerConfig, steps: int, legacy: Legacy | None = None
) -> optax.GradientTransformation:
    if config.name == "adagrad":
        adapt = optax.scale_by_rss(initial_accumulator_value=1.0, eps=0.0)
    elif config.name == "sgd":
        adapt = optax.identity()
    elif config.unfreezing:
        adapt = adam_from_first_steps(config, steps)
    else:
        adapt = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)
    chain = optax.chain(
        optax.scale(config.gradient_scale),
        _clip(config.clip_norm) if config.clip_norm else optax.identity(),
        adapt,
        optax.add_decayed_weights(config.weight_decay, _decays),
        _trust_by_matrix(legacy or Legacy()) if config.name == "lamb" else optax.identity(),
        optax.scale_by_learning_rate(make_schedule(config, steps)),
    )
    return by_layer(chain, config, steps) if config.layer_decay < 1 or config.unfreezing else chain
