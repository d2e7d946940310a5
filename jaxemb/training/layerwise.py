"""Rates by layer, and gradual unfreezing (Howard and Ruder 2018), for any optimizer and model.

Neither adds to an optimizer's state, so a run may take them up or drop them when it resumes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxemb.training import layer_stacks
from jaxemb.training.job_config import OptimizerConfig, in_steps


def _depths(params: Any) -> tuple[Any, int]:
    """How many layers each parameter lies below the top, and the greatest such number."""
    numbers = layer_stacks.layer_numbers(params)
    top = max(int(number.max()) for number in jax.tree.leaves(numbers))
    depths = jax.tree.map(lambda number: top - number, numbers)
    return depths, max(int(depth.max()) for depth in jax.tree.leaves(depths))


def first_steps(config: OptimizerConfig, steps: int, params: Any) -> Any:
    """When each parameter starts to train: the top at once, and the others at even intervals."""
    depths, deepest = _depths(params)
    span = in_steps(config.unfreezing, steps)
    return jax.tree.map(lambda depth: depth * span // max(deepest, 1), depths)


def adam_from_first_steps(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
    """Adam, with each parameter's moments corrected for the number of steps that it has taken.

    By the run's own count, a layer's first updates would be several times too large.
    """
    adam = optax.scale_by_adam(config.beta1, config.beta2, config.epsilon)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        _, state = adam.update(gradients, state)

        def direction(mean: jax.Array, square: jax.Array, first: jax.Array) -> jax.Array:
            taken = jnp.maximum(state.count - first, 1)
            size = jnp.sqrt(square / (1 - config.beta2**taken))
            return mean / (1 - config.beta1**taken) / (size + config.epsilon)

        firsts = first_steps(config, steps, params)
        return jax.tree.map(direction, state.mu, state.nu, firsts), state

    return optax.GradientTransformation(adam.init, update)


def by_layer(
    chain: optax.GradientTransformation, config: OptimizerConfig, steps: int
) -> optax.GradientTransformation:
    """`chain` ends in the schedule, whose state counts the steps."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        step, firsts = state[-1].count, first_steps(config, steps, params)

        def unfrozen(tree: Any) -> Any:
            return jax.tree.map(lambda x, first: jnp.where(step >= first, x, 0), tree, firsts)

        # A frozen gradient stays out of the clipping and the moments; its update, out of the decay.
        updates, state = chain.update(unfrozen(gradients), state, params)
        shares = jax.tree.map(lambda depth: config.layer_decay**depth, _depths(params)[0])
        return unfrozen(jax.tree.map(jnp.multiply, updates, shares)), state

    return optax.GradientTransformation(chain.init, update)
