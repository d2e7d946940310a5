"""Layer-wise learning rate decay, and gradual unfreezing (Howard and Ruder 2018).

Neither adds to an optimizer's state, so a run may turn them on or off when it resumes.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxemb.training import layer_stacks


def by_layer(
    chain: optax.GradientTransformation, layer_decay: float, unfreezing_steps: int
) -> optax.GradientTransformation:
    """`chain` must end in the schedule, whose state counts the steps."""

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        step = state[-1].count
        first_steps = _first_steps(params, unfreezing_steps)

        def zero_if_frozen(tree: Any) -> Any:
            return jax.tree.map(lambda x, first: jnp.where(step >= first, x, 0), tree, first_steps)

        # A frozen layer stays out of the clipping and the moments, and gets no weight decay.
        updates, state = chain.update(zero_if_frozen(gradients), state, params)
        updates = jax.tree.map(lambda x, depth: x * layer_decay**depth, updates, _depths(params))
        return zero_if_frozen(updates), state

    return optax.GradientTransformation(chain.init, update)


def scale_by_adam(
    beta1: float, beta2: float, epsilon: float, unfreezing_steps: int
) -> optax.GradientTransformation:
    """Adam, whose bias correction counts each parameter's steps from when it was unfrozen.

    By the run's own count, a layer's first updates would be several times too large.
    """
    adam = optax.scale_by_adam(beta1, beta2, epsilon)

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        _, state = adam.update(gradients, state)

        def direction(mu: jax.Array, nu: jax.Array, first_step: jax.Array) -> jax.Array:
            count = jnp.maximum(state.count - first_step, 1)
            return mu / (1 - beta1**count) / (jnp.sqrt(nu / (1 - beta2**count)) + epsilon)

        first_steps = _first_steps(params, unfreezing_steps)
        return jax.tree.map(direction, state.mu, state.nu, first_steps), state

    return optax.GradientTransformation(adam.init, update)


def _depths(params: Any) -> Any:
    """How many layers each parameter lies below the top."""
    numbers = layer_stacks.layer_numbers(params)
    top = layer_stacks.largest(numbers)
    return jax.tree.map(lambda number: top - number, numbers)


def _first_steps(params: Any, unfreezing_steps: int) -> Any:
    """When each parameter starts to train: the top at once, and the others at even intervals."""
    depths = _depths(params)
    deepest = max(layer_stacks.largest(depths), 1)
    return jax.tree.map(lambda depth: depth * unfreezing_steps // deepest, depths)
