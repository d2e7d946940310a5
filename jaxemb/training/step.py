"""The one training step: loss, gradient accumulation and the optimizer's update.

The step is a pure function, which trainer.py compiles and shards. Under mixed precision, the
modules cast the parameters for their matmuls, so all that is here stays float32.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jaxtyping import Array, PyTree

from jaxemb.models.architecture import Params
from jaxemb.training import layer_stacks
from jaxemb.training.job_config import JobConfig
from jaxemb.training.loss import Batch, Carry, Keys, Loss, Outcome, Score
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
    param_shardings: PyTree[NamedSharding],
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
    used_rows = UsedRows(state.params, used_ids)
    old = used_rows.take(state)

    loss = BatchLoss(objective, frozen, used_rows)
    inputs = old.params, old.rows["carry"], batch, keys
    num_microbatches = config.train.accumulation
    if num_microbatches == 1:
        gradients, result = jax.grad(loss.compute, has_aux=True)(*inputs)
    else:
        gradients, result = _accumulate_gradients(loss, num_microbatches, param_shardings, *inputs)

    with jax.named_scope("optimizer"):  # Profiles and plans show this name.
        updates, optimizer_state = optimizer.update(gradients, old.optimizer, old.params)
        params = optax.apply_updates(old.params, updates)
        new = State(params, optimizer_state, {"carry": result.carry})

        # The update is skipped if the loss or the gradient is not finite.
        gradient_norm = optax.tree.norm(gradients)
        is_finite = jnp.isfinite(gradient_norm) & jnp.isfinite(result.loss)
        new = jax.tree.map(lambda after, before: jnp.where(is_finite, after, before), new, old)

    report = {"loss": result.loss, **result.terms, "gradient_norm": gradient_norm}
    return used_rows.put(state, new), report | {"applied": is_finite, "stop": stop.max()}


class LossResult(NamedTuple):
    loss: Array
    terms: dict[str, Array]
    """The mean of each term of the loss, before its weight."""
    carry: Carry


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
        whole_batch: Mapping[str, Score] | None = None,
    ) -> tuple[Array, LossResult]:
        """A microbatch divides its sums by the `whole_batch`'s weights, so the means add up."""
        outcome = self.forward(params, carry, batch, keys)
        scores = whole_batch or outcome.losses
        totals = {name: score.total for name, score in outcome.losses.items()}
        means = {name: totals[name] / jnp.maximum(scores[name].weight, 1) for name in totals}
        result = LossResult(self._weighted_sum(means), means, outcome.carry)
        return self._weighted_sum(totals) if self.objective.sums_gradients else result.loss, result

    def _weighted_sum(self, terms: Mapping[str, Array]) -> Array:
        weights = self.objective.loss_weights
        return jnp.asarray(sum(weights[name] * terms[name] for name in weights))


def _accumulate_gradients(
    loss: BatchLoss,
    num_microbatches: int,
    shardings: PyTree[NamedSharding],
    params: Params,
    carry: Carry,
    batch: Batch,
    keys: Keys,
) -> tuple[Params, LossResult]:
    """Gradient accumulation: the whole batch's gradient, summed over one microbatch at a time."""
    # Only the weights are used. They depend on the batch alone, so the compiler drops the model.
    whole_batch = loss.forward(params, carry, batch, keys).losses
    gradient_of = jax.grad(loss.compute, has_aux=True)

    def split(rows: Array) -> Array:
        """A microbatch takes every n-th row, so that no row has to move to another device."""
        return rows.reshape(-1, num_microbatches, *rows.shape[1:]).swapaxes(0, 1)

    def join(rows: Array) -> Array:
        return rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:])

    def add_gradient(
        total: Params, inputs: tuple[Carry, Batch, Array]
    ) -> tuple[Params, LossResult]:
        own_carry, microbatch, dropout_key = inputs
        own_keys = keys._replace(dropout=dropout_key)
        gradients, result = gradient_of(params, own_carry, microbatch, own_keys, whole_batch)
        total = jax.tree.map(jnp.add, total, gradients)
        return jax.lax.with_sharding_constraint(total, shardings), result

    carries, microbatches = jax.tree.map(split, (carry, batch))
    dropout_keys = jax.random.split(keys.dropout, num_microbatches)
    zeros = jax.tree.map(jnp.zeros_like, params)
    gradients, results = jax.lax.scan(add_gradient, zeros, (carries, microbatches, dropout_keys))
    new_carry = jax.tree.map(join, results.carry)
    return gradients, LossResult(
        results.loss.sum(), jax.tree.map(jnp.sum, results.terms), new_carry
    )


def init_key(seed: Array | np.uint32) -> Array:
    return jax.random.fold_in(jax.random.key(seed), 0)


def step_keys(seed: Array | np.uint32, step: Array | int) -> Keys:
    """The keys depend only on the seed and the step, so a resumed run draws the same numbers."""
    training_key = jax.random.fold_in(jax.random.key(seed), 1)
    return Keys(*jax.random.split(jax.random.fold_in(training_key, step)))
