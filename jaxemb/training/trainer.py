"""Compiling the training step over a mesh: sharding, rematerialization and checks of memory."""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PyTree

from jaxemb.devices import sharding
from jaxemb.devices.chips import device_memory, memory_capacity
from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Params
from jaxemb.models.registry import count_params
from jaxemb.training import layer_stacks
from jaxemb.training.job_config import JobConfig
from jaxemb.training.loss import Batch, Execution, Loss
from jaxemb.training.optimizers import make_optimizer
from jaxemb.training.rematerialization import POLICY_IN_WORDS, allowed_executions, saved_activations
from jaxemb.training.sparse_updates import UsedRows
from jaxemb.training.step import (
    BatchLoss,
    Report,
    State,
    init_key,
    is_data_parallel,
    step_keys,
    train_step,
)

Shapes = Mapping[str, object]
"""A batch, or the shapes of its arrays."""

_USABLE_MEMORY = 0.85
_MARGIN = 1.5  # This multiplies the saved activations, to allow for the layer that is at work.
_ESTIMATE_ERROR = 4  # A step's memory is within this factor of the activations that it saves.
_BYTES_BESIDE_MATMULS = 100_000  # This is far more for each token than any model needs.


class _Program(NamedTuple):
    """The step for one shape of batch."""

    execution: Execution
    state: State
    """The shapes and the shardings of the state that it takes and gives."""
    call: jax.stages.Wrapped


class Trainer:
    """Makes and updates a `State`, with the batch sharded by rows over the mesh."""

    may_unroll = False
    """Unrolled layers take minutes to compile, which pays only in a long run with few shapes."""

    def __init__(self, config: JobConfig, objective: Loss, mesh: Mesh):
        self.config = config
        self.objective = objective
        self.mesh = mesh
        self.abstract_state = self._with_shardings(jax.eval_shape(self._init, self._seed))
        self.norm = sharding.jit(optax.tree.norm, out_shardings=sharding.replicated(mesh))
        shardings = _shardings(self.abstract_state)
        self._compiled_init = sharding.jit(self._init, out_shardings=shardings)
        self._stack = sharding.jit(layer_stacks.stack, out_shardings=shardings)
        gradients = self.abstract_state.params
        self._min_memory = _bytes_per_device((self.abstract_state, gradients))
        self._programs: dict[tuple[object, ...], _Program] = {}

    @property
    def optimizer(self) -> optax.GradientTransformation:
        config = self.config
        return make_optimizer(
            config.optimizer, config.train.steps, config.legacy, config.train.dtype
        )

    @property
    def _seed(self) -> np.uint32:
        """The seed is an argument of the compiled programs, so that they serve every seed."""
        return np.uint32(self.config.seed)

    @functools.cached_property
    def frozen(self) -> Params | None:
        replicated = sharding.replicated(self.mesh)
        return jax.tree.map(lambda array: sharding.place(array, replicated), self.objective.frozen)

    def objective_for(self, batch: Shapes) -> Loss:
        """A run may train the same parameters in another way on some of its batches."""
        return self.objective

    def with_seed(self, seed: int) -> Self:
        """A trainer for another run with the same settings, which compiles nothing again."""
        other = copy.copy(self)
        other.config = self.config.model_copy(update={"seed": seed})
        return other

    def init(self) -> State:
        self._check_state_fits()
        return self._compiled_init(self._seed)

    def _init(self, seed: Array | np.uint32) -> State:
        params = self.objective.init(init_key(seed))
        carry = self.objective.init_carry(self.config.train.batch_size)
        return State(params, self.optimizer.init(params), {"carry": carry})

    def step(
        self, state: State, batch: Batch, stop: Numbers, step: np.int32
    ) -> tuple[State, Report]:
        """`state` is donated. The new state may have its layers unstacked: see `as_stored`."""
        program = self._program(batch)
        needs_unstacked = layer_stacks.is_unstacked(program.state)
        if needs_unstacked != layer_stacks.is_unstacked(state):
            convert = _unstack if needs_unstacked else layer_stacks.stack
            old_state = state
            state = sharding.jit(convert, out_shardings=_shardings(program.state))(old_state)
            for array in jax.tree.leaves(old_state):
                array.delete()
        return program.call(state, self.frozen, batch, stop, self._seed, step)

    def as_stored(self, state: State) -> State:
        """The state with its layers stacked, as checkpoints and evaluation take it."""
        return self._stack(state) if layer_stacks.is_unstacked(state) else state

    def trace(self, batch: Shapes) -> jax.stages.Traced:
        """The step for a batch of these shapes, ready to be lowered for any platform."""
        stop = jax.ShapeDtypeStruct(jax.tree.leaves(batch)[0].shape[:1], jnp.int32)
        _, state, call = self._program(batch)
        return call.trace(state, self.objective.frozen, batch, stop, self._seed, np.int32(0))

    def describe_execution(self, batch: Shapes) -> str:
        """In words, how the step runs on a batch of these shapes."""
        return POLICY_IN_WORDS[self._program(batch).execution.remat]

    def _program(self, batch: Shapes) -> _Program:
        # The schedule depends on the number of steps, which may be known only with the corpus.
        key = self.config.train.steps, *(leaf.shape for leaf in jax.tree.leaves(batch))
        if key not in self._programs:
            self._programs[key] = self._make_program(
                self.objective_for(batch), self._choose_execution(batch)
            )
        return self._programs[key]

    def _make_program(self, objective: Loss, execution: Execution) -> _Program:
        state = self.abstract_state
        if execution.unroll:
            state = self._with_shardings(jax.eval_shape(lambda: _unstack(self._init(self._seed))))
        if is_data_parallel(self.config.train, self.mesh):  # The loss sees one device's rows.
            layout = dataclasses.replace(execution.layout, batch_sharding=None)
            objective = objective.with_execution(execution._replace(layout=layout))
        else:
            objective = objective.with_execution(execution)
        shardings = _shardings(state)
        by_rows = sharding.by_rows(self.mesh)
        replicated = sharding.replicated(self.mesh)
        call = sharding.jit(
            functools.partial(train_step, self.config, objective, self.optimizer, self.mesh),
            in_shardings=(shardings, replicated, by_rows, by_rows, replicated, replicated),
            out_shardings=(shardings, replicated),
            donate_argnums=0,
        )
        return _Program(execution, state, call)

    def _with_shardings(self, shapes: State) -> State:
        """FSDP shards the parameters and the optimizer's state. Otherwise they are replicated."""

        def of_weights(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if self.config.train.sharding == "fsdp":
                return leaf.update(sharding=sharding.fully_sharded(self.mesh, leaf.shape))
            return leaf.update(sharding=sharding.replicated(self.mesh))

        return State(
            jax.tree.map(of_weights, shapes.params),
            jax.tree.map(of_weights, shapes.optimizer),
            jax.tree.map(lambda x: x.update(sharding=sharding.by_rows(self.mesh)), shapes.rows),
        )

    def _choose_execution(self, batch: Shapes) -> Execution:
        """The fastest rematerialization policy that fits the devices."""
        train = self.config.train
        params = self.abstract_state.params
        frozen_bytes = 4 * count_params(self.objective.frozen)
        # Mixed precision makes a bfloat16 copy of the parameters, which is whole even under FSDP.
        fixed_bytes = self._min_memory + frozen_bytes + 2 * count_params(params)
        if train.accumulation > 1:
            fixed_bytes += _bytes_per_device(params)  # This is the sum of the gradients.
        # A checkpoint of unrolled layers needs room for a second, stacked copy of the state.
        two_states = 2 * _bytes_per_device(self.abstract_state) + frozen_bytes

        *faster, slowest = allowed_executions(train, self.mesh, self.may_unroll)
        for execution in faster:
            activations = self._activation_bytes(batch, execution)
            needed = fixed_bytes + _MARGIN * (activations / self.mesh.size / train.accumulation)
            if execution.unroll:
                needed = max(needed, two_states)
            if needed <= _USABLE_MEMORY * memory_capacity(self.mesh):
                return execution
        return slowest

    def _activation_bytes(self, batch: Shapes, execution: Execution) -> int:
        """How much the forward pass of a whole batch saves for the backward pass."""
        objective = self.objective_for(batch).without_caching().with_execution(execution)

        def activations(frozen: Params | None, batch: Batch) -> list[Array]:
            params, _, rows = self._init(self._seed)
            keys = step_keys(self._seed, 0)
            compute = BatchLoss(objective, frozen, UsedRows({})).compute
            loss = functools.partial(compute, carry=rows["carry"], batch=batch, keys=keys)
            return saved_activations(loss, params, frozen, execution.remat)

        arrays = jax.eval_shape(activations, self.objective.frozen, batch)
        return sum(array.size * array.dtype.itemsize for array in arrays)

    def _check_state_fits(self) -> None:
        needed = self._min_memory
        capacity = memory_capacity(self.mesh)
        if needed > capacity:
            hint = "Choose a smaller model, or more devices with train.sharding=fsdp."
            if _bytes_per_device(self.abstract_state.rows) > needed / 2:
                hint = "Most of that is the state that each row carries: lower train.batch_size."
            raise ConfigError(
                f"Training {count_params(self.abstract_state.params):,} parameters takes at least"
                f" {needed / 2**30:,.0f} GiB on each device, which has {capacity / 2**30:,.0f}."
                f" {hint}"
            )

    def check_batch_fits(self, batch: Shapes, length: int, key: str = "train.batch_size") -> None:
        """Refuse a batch in rows of `length` that cannot fit. `key` is the setting for its size."""
        self._check_state_fits()
        capacity = memory_capacity(self.mesh)
        num_shares = self.mesh.size * self.config.train.accumulation
        tokens_at_once = jax.tree.leaves(batch)[0].shape[0] * length / num_shares
        # A matmul takes more FLOPs than its result has bytes. This spares small runs the tracing.
        flops_per_token = self.objective_for(batch).flops_per_token(length)
        at_most = tokens_at_once * (flops_per_token + _BYTES_BESIDE_MATMULS)
        if _ESTIMATE_ERROR * at_most < capacity:
            return
        activations = self._activation_bytes(batch, self._program(batch).execution)
        needed = self._min_memory + activations / num_shares
        if capacity / _ESTIMATE_ERROR < needed < capacity * _ESTIMATE_ERROR:
            if sharding.platform(self.mesh) != "cpu":
                return  # An accelerator reports a lack of memory, where a CPU's process is killed.
            needed = device_memory(self.trace(batch).lower().compile())
        if needed > capacity:
            raise ConfigError(
                f"A batch in rows of {length:,} takes about {needed / 2**30:,.0f} GiB on each"
                f" device, which has {capacity / 2**30:,.0f}. Lower {key}, or take the same batch"
                " in microbatches with a higher train.accumulation."
            )


def _unstack(state: State) -> State:
    params, optimizer = layer_stacks.unstack((state.params, state.optimizer))
    return State(params, optimizer, state.rows)


def _shardings(state: State) -> State:
    return jax.tree.map(lambda leaf: leaf.sharding, state)


def _bytes_per_device(arrays: PyTree[jax.ShapeDtypeStruct]) -> int:
    return sum(
        leaf.dtype.itemsize * math.prod(leaf.sharding.shard_shape(leaf.shape))
        for leaf in jax.tree.leaves(arrays)
    )
