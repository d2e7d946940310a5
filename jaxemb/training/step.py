"""The one training step: loss, gradient accumulation and the optimizer's update.

The step is a pure function, which trainer.py compiles and shards. Under mixed precision, the
modules cast the parameters for their matmuls, so all that is here stays float32.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxemb.devices import sharding
from jaxemb.models.architecture import Params
from jaxemb.training import layer_stacks
from jaxemb.training.job_config import JobConfig, LoopConfig
from jaxemb.training.loss import Batch, Carry, Keys, Loss, Outcome, split_into_microbatches
from jaxemb.training.optimizers import allows_sparse_updates
from jaxemb.training.sparse_updates import UsedRows

Report = dict[str, Array]
"""The losses of a step and its other figures, each a single number."""


class State(NamedTuple):
    """All that changes in a run, but the step's number. Each field is an item of a checkpoint."""

    params: Params
    optimizer: optax.OptState
    rows: dict[str, Carry]
    """What each row of the batch carries from step to step, under "carry"."""


def train_step(
    config: JobConfig,
    objective: Loss,
    optimizer: optax.GradientTransformation,
    mesh: Mesh,
    state: State,
    frozen: Params | None,
    batch: Batch,
    stop: Array,
    seed: Array,
    step: Array,
) -> tuple[State, Report]:
    """`stop` has each host's signal, if any, so that all hosts learn of it at the same step."""
    keys = step_keys(seed, step)

    # Of a large embedding table, only the rows that this batch uses are updated.
    used_ids = objective.rows_used(batch, keys) if allows_sparse_updates(config.optimizer) else {}
    # Every device gets all the ids, or they would exchange an index as long as the table.
    used_ids = jax.lax.with_sharding_constraint(used_ids, sharding.replicated(mesh))
    used_rows = UsedRows.of(state.params, used_ids)
    old = used_rows.take(state)

    gradients_of: Callable = functools.partial(_gradients, objective, config.train, mesh)
    if is_data_parallel(config.train, mesh):
        gradients_of = sharding.data_parallel(gradients_of, mesh)
    shared = old.params, frozen, used_rows, keys
    (gradients, losses), carry = gradients_of(shared, (old.rows["carry"], batch))

    with jax.named_scope("optimizer"):  # Profiles and plans show this name.
        updates, optimizer_state = optimizer.update(gradients, old.optimizer, old.params)
        params = optax.apply_updates(old.params, updates)
        new = State(params, optimizer_state, {"carry": carry})

        # The update is skipped if the loss or the gradient is not finite.
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(gradient_norm) & jnp.isfinite(losses.loss)
        new = jax.tree.map(lambda after, before: jnp.where(is_finite, after, before), new, old)

    report = {"loss": losses.loss, **losses.terms, "gradient_norm": gradient_norm}
    return used_rows.put(state, new), report | {"applied": is_finite, "stop": stop.max()}


def is_data_parallel(train: LoopConfig, mesh: Mesh) -> bool:
    """Whether each device runs the loss on its own rows, and gradients are summed once a step.

    FSDP is left to the compiler, which can gather one layer's weights at a time.
    """
    return mesh.size > 1 and train.sharding != "fsdp"


class Losses(NamedTuple):
    """These add up over microbatches and devices."""

    loss: Array
    terms: dict[str, Array]
    """The mean of each term of the loss, before its weight."""


class BatchLoss(NamedTuple):
    """An objective's loss, as a function of the parameters that are trained."""

    objective: Loss
    frozen: Params | None
    used_rows: UsedRows

    def forward(self, params: Params, carry: Carry, batch: Batch, keys: Keys) -> Outcome:
        params = self.used_rows.as_tables(layer_stacks.stack(params))
        return self.objective(params | {"frozen": self.frozen}, carry, batch, keys)

    def compute(
        self,
        params: Params,
        carry: Carry,
        batch: Batch,
        keys: Keys,
        weights: Mapping[str, Array] | None = None,
    ) -> tuple[Array, tuple[Losses, Carry]]:
        """A microbatch divides its sums by the whole batch's `weights`, so the means add up."""
        outcome = self.forward(params, carry, batch, keys)
        weights = weights or _total_weights(outcome)
        totals = {name: score.total for name, score in outcome.losses.items()}
        means = {name: totals[name] / jnp.maximum(weights[name], 1) for name in totals}
        losses = Losses(self._weighted_sum(means), means)
        minimized = self._weighted_sum(totals) if self.objective.sums_gradients else losses.loss
        return minimized, (losses, outcome.carry)

    def _weighted_sum(self, terms: Mapping[str, Array]) -> Array:
        weights = self.objective.loss_weights
        return jnp.asarray(sum(weights[name] * terms[name] for name in weights))


def _total_weights(outcome: Outcome) -> dict[str, Array]:
    weights = {name: score.weight for name, score in outcome.losses.items()}
    return sharding.sum_over_devices(jax.lax.stop_gradient(weights))


def _gradients(
    objective: Loss,
    train: LoopConfig,
    mesh: Mesh,
    shared: tuple[Params, Params | None, UsedRows, Keys],
    rows: tuple[Carry, Batch],
) -> tuple[tuple[Params, Losses], Carry]:
    """The gradient of these rows. Gradient accumulation sums it over one microbatch at a time."""
    params, frozen, used_rows, keys = shared
    loss = BatchLoss(objective, frozen, used_rows)
    gradient_of = jax.grad(loss.compute, has_aux=True)
    num_microbatches = 1 if objective.caches_gradients else train.accumulation
    if num_microbatches == 1:
        gradients, (losses, carry) = gradient_of(params, *rows, keys)
        return (gradients, losses), carry

    # The weights depend on the batch alone, so the compiler drops the model from this pass.
    weights = _total_weights(loss.forward(params, *rows, keys))

    def join(rows: Array) -> Array:
        return rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:])

    def add_gradient(
        total: Params, inputs: tuple[tuple[Carry, Batch], Array]
    ) -> tuple[Params, tuple[Losses, Carry]]:
        microbatch, dropout_key = inputs
        own_keys = keys._replace(dropout=dropout_key)
        gradients, results = gradient_of(params, *microbatch, own_keys, weights)
        if train.sharding == "fsdp":  # Otherwise the compiler would gather the total to add to it.
            gradients = sharding.keep_fully_sharded(mesh, gradients)
        return jax.tree.map(jnp.add, total, gradients), results

    microbatches = split_into_microbatches(rows, num_microbatches)
    dropout_keys = jax.random.split(keys.dropout, num_microbatches)
    zeros = jax.tree.map(jnp.zeros_like, params)
    gradients, (losses, carries) = jax.lax.scan(add_gradient, zeros, (microbatches, dropout_keys))
    return (gradients, jax.tree.map(jnp.sum, losses)), jax.tree.map(join, carries)


def init_key(seed: Array | np.uint32) -> Array:
    return jax.random.fold_in(jax.random.key(seed), 0)


def step_keys(seed: Array | np.uint32, step: Array | int) -> Keys:
    """The keys depend only on the seed and the step, so a resumed run draws the same numbers."""
    training_key = jax.random.fold_in(jax.random.key(seed), 1)
    return Keys(*jax.random.split(jax.random.fold_in(training_key, step)))
