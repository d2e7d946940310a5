"""The one training step, compiled over a mesh."""

import functools
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError
from jaxemb.models.base import ModelConfig, Params
from jaxemb.models.registry import build_module, count_params
from jaxemb.training.chips import memory_capacity
from jaxemb.training.loss import Keys, Loss, Score
from jaxemb.training.optimizers import make_optimizer
from jaxemb.training.settings import JobConfig, LoopConfig


def module_to_train(model: ModelConfig, train: LoopConfig, mesh: Mesh) -> nn.Module:
    is_fused = train.attention == "fused"
    if is_fused and model.dropouts().get("attention_dropout"):
        raise ConfigError(
            "Fused attention has no dropout. Set model.attention_dropout=0, or for a task,"
            " task.dropout=0."
        )
    return build_module(model, train.dtype, train.remat, mesh if is_fused else None)


class State(NamedTuple):
    """All that changes in a run, but the step's number. Each field is an item of a checkpoint."""

    params: Params
    optimizer: Any
    rows: dict[str, Any]
    """What each row of the batch carries from step to step, under "carry"."""


class Trainer:
    """Makes and updates a `State`, with the batch split by rows over the mesh."""

    def __init__(self, config: JobConfig, objective: Loss, mesh: Mesh):
        self.config, self.objective, self.mesh = config, objective, mesh
        self._optimizer = make_optimizer(config.optimizer, config.train.steps)
        shapes = jax.eval_shape(self._init)
        rows, everywhere = sharding.by_rows(mesh), sharding.replicated(mesh)

        def of_weights(leaf: Any) -> Any:
            is_fsdp = config.train.sharding == "fsdp"
            return sharding.fully_sharded(mesh, leaf.shape) if is_fsdp else everywhere

        self.shardings = State(
            jax.tree.map(of_weights, shapes.params),
            jax.tree.map(of_weights, shapes.optimizer),
            jax.tree.map(lambda _: rows, shapes.rows),
        )
        self.abstract_state: State = jax.tree.map(
            lambda leaf, where: leaf.update(sharding=where), shapes, self.shardings
        )
        self.norm = sharding.jit(optax.tree.norm, out_shardings=everywhere)
        self._compiled_step = sharding.jit(
            self._step,
            in_shardings=(self.shardings, everywhere, rows, rows, everywhere),
            out_shardings=(self.shardings, everywhere),
            donate_argnums=0,
        )

    def init(self) -> State:
        leaves = jax.tree.leaves((self.abstract_state, self.abstract_state.params))  # and gradients
        needed = sum(4 * math.prod(leaf.sharding.shard_shape(leaf.shape)) for leaf in leaves)
        if needed > (capacity := memory_capacity(self.mesh.local_devices[0])):
            raise ConfigError(
                f"Training {count_params(self.abstract_state.params):,} parameters takes at least"
                f" {needed / 2**30:,.0f} GiB on each device, which has {capacity / 2**30:,.0f}."
                " Choose a smaller model, or more devices with train.sharding=fsdp."
            )
        return sharding.jit(self._init, out_shardings=self.shardings)()

    @functools.cached_property
    def frozen(self) -> Any:
        return sharding.place_everywhere(self.mesh, self.objective.frozen)

    def step(self, state: State, batch: Any, stop: Any, step: Any) -> tuple[State, Any]:
        """`stop` rides along with the batch, so that all hosts learn of a signal at one step."""
        return self._compiled_step(state, self.frozen, batch, stop, step)

    def trace(self, batch: Any) -> Any:
        """The step for a batch of these shapes, ready to be lowered for any platform."""
        stop = jax.ShapeDtypeStruct(jax.tree.leaves(batch)[0].shape[:1], jnp.int32)
        inputs = self.objective.frozen, batch, stop, np.int32(0)
        return self._compiled_step.trace(self.abstract_state, *inputs)

    def _key(self, purpose: int) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.config.seed), purpose)

    def _init(self) -> State:
        params = self.objective.init(self._key(0))
        carry = self.objective.init_carry(self.config.train.batch_size)
        return State(params, self._optimizer.init(params), {"carry": carry})

    def _step(
        self, state: State, frozen: Any, batch: Any, stop: jax.Array, step: jax.Array
    ) -> tuple[State, dict[str, jax.Array]]:
        keys = Keys(*jax.random.split(jax.random.fold_in(self._key(1), step)))
        with sharding.keep_rows_sharded(self.mesh):
            gradients, losses, carry = self._gradients(state, frozen, batch, keys)
        updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
        updated = State(optax.apply_updates(state.params, updates), optimizer, {"carry": carry})

        loss = sum(weight * losses[name] for name, weight in self.objective.loss_weights.items())
        norm = optax.tree.norm(gradients)
        applied = jnp.isfinite(norm) & jnp.isfinite(loss)
        state = jax.tree.map(functools.partial(jnp.where, applied), updated, state)
        report = {"loss": loss, **losses, "gradient_norm": norm}
        return state, report | {"applied": applied, "stop": stop.max()}

    def _gradients(
        self, state: State, frozen: Any, batch: Any, keys: Keys
    ) -> tuple[Params, Any, Any]:
        """The gradient, the mean losses and the new carry, a part of the batch at a time."""
        objective, parts, carry = (
            self.objective,
            self.config.train.accumulation,
            state.rows["carry"],
        )

        def loss_of(params: Params, carry: Any, batch: Any, keys: Keys, whole: Any) -> Any:
            outcome = objective(params | {"frozen": frozen}, carry, batch, keys)
            whole = whole or outcome.losses
            means = {
                name: score.total / jnp.maximum(whole[name].weight, 1)
                for name, score in outcome.losses.items()
            }
            loss = sum(weight * means[name] for name, weight in objective.loss_weights.items())
            return loss, (means, outcome.carry)

        gradient_of = jax.grad(loss_of, has_aux=True)
        if parts == 1:
            gradients, (means, carry) = gradient_of(state.params, carry, batch, keys, None)
            return gradients, means, carry

        # Only the weights are used, and they follow from the batch: the compiler drops the rest.
        whole: dict[str, Score] = objective(
            state.params | {"frozen": frozen}, carry, batch, keys
        ).losses

        def add_part(total: Params, part: Any) -> tuple[Params, Any]:
            *inputs, key = part
            gradients, rest = gradient_of(state.params, *inputs, keys._replace(dropout=key), whole)
            total = jax.tree.map(jnp.add, total, gradients)
            return jax.lax.with_sharding_constraint(total, self.shardings.params), rest

        # A part takes every n-th row, so that each device gives a share of the rows it has.
        split = jax.tree.map(
            lambda rows: rows.reshape(-1, parts, *rows.shape[1:]).swapaxes(0, 1), (carry, batch)
        )
        gradients, (means, carry) = jax.lax.scan(
            add_part,
            optax.tree.zeros_like(state.params),
            (*split, jax.random.split(keys.dropout, parts)),
        )
        carry = jax.tree.map(lambda rows: rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:]), carry)
        return gradients, jax.tree.map(jnp.sum, means), carry
