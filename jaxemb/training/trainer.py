"""The one training step, compiled over a mesh."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from jaxemb.devices import sharding
from jaxemb.devices.chips import device_memory, memory_capacity
from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Params
from jaxemb.models.registry import count_params
from jaxemb.training import layer_stacks
from jaxemb.training.gradients import Differentiated
from jaxemb.training.job_config import JobConfig
from jaxemb.training.loss import Batch, Carry, Execution, Keys, Loss, Outcome
from jaxemb.training.optimizers import make_optimizer, rests_without_gradient
from jaxemb.training.rematerialization import (
    bytes_on_a_device,
    fastest_execution,
    kept_for_gradient,
)
from jaxemb.training.sparse_updates import UsedRows
from jaxemb.training.step import State

Report = dict[str, Array]
"""The losses of a step and its other figures, each a single number."""
Shapes = Mapping[str, object]
"""A batch, or the shapes of its arrays."""

_REMAT_IN_WORDS = {
    "none": "layers unrolled, and no rematerialization",
    "save_matmuls": "matmuls saved, and the rest rematerialized",
    "full": "each layer rematerialized",
}
# What a step needs is within this factor of the arrays that it keeps for the gradient.
_ESTIMATE_ERROR = 4
_BYTES_BESIDE_MATMULS = 100_000  # for each token: far more than any model's lookups and features


def _apart(state: State) -> State:
    return State(
        layer_stacks.unstack(state.params), layer_stacks.unstack(state.optimizer), state.rows
    )


class _Program(NamedTuple):
    """The step for one shape of batch."""

    execution: Execution
    state: State
    """The shapes and the shardings of the state that it takes and gives."""
    call: jax.stages.Wrapped


class Trainer:
    """Makes and updates a `State`, with the batch split by rows over the mesh."""

    may_unroll = False
    """That pays for a long run with few shapes of batch, since each takes minutes to compile."""

    def __init__(self, config: JobConfig, objective: Loss, mesh: Mesh):
        self.config, self.objective, self.mesh = config, objective, mesh
        self.abstract_state = self._sharded(jax.eval_shape(self._init, self._seed))
        self._fresh = sharding.jit(self._init, out_shardings=_shardings(self.abstract_state))
        self.norm = sharding.jit(optax.tree.norm, out_shardings=sharding.replicated(mesh))
        self._stack = sharding.jit(
            layer_stacks.stack, out_shardings=_shardings(self.abstract_state)
        )
        self._least_memory = bytes_on_a_device((self.abstract_state, self.abstract_state.params))
        self._programs: dict[tuple[tuple[int, ...], ...], _Program] = {}

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.config.train.steps, self.config.legacy)

    def with_seed(self, seed: int) -> Self:
        """A trainer for another run with the same settings, which compiles nothing again."""
        other = copy.copy(self)
        other.config = self.config.model_copy(update={"seed": seed})
        return other

    @property
    def _seed(self) -> np.uint32:
        """An argument of the compiled programs, so that they serve every seed."""
        return np.uint32(self.config.seed)

    def init(self) -> State:
        self._check_state_fits()
        return self._fresh(self._seed)

    def _check_state_fits(self) -> None:
        needed = self._least_memory  # for the state and the gradients
        if needed > (capacity := memory_capacity(self.mesh)):
            remedy = "Choose a smaller model, or more devices with train.sharding=fsdp."
            if bytes_on_a_device(self.abstract_state.rows) > needed / 2:
                remedy = "Most of that is the state that each row carries: lower train.batch_size."
            raise ConfigError(
                f"Training {count_params(self.abstract_state.params):,} parameters takes at least"
                f" {needed / 2**30:,.0f} GiB on each device, which has {capacity / 2**30:,.0f}."
                f" {remedy}"
            )

    def check_batch_fits(self, batch: Shapes, length: int, key: str = "train.batch_size") -> None:
        """Refuse a batch of these shapes, in rows of `length`, if it cannot fit the devices.

        `key` is the setting that gave its size.
        """
        train, capacity = self.config.train, memory_capacity(self.mesh)
        self._check_state_fits()
        microbatches = self.mesh.size * train.accumulation
        tokens = jax.tree.leaves(batch)[0].shape[0] * length / microbatches
        # A matmul takes more FLOPs than its result has bytes. This spares small runs the tracing.
        at_most = tokens * (self.objective.flops_per_token(length) + _BYTES_BESIDE_MATMULS)
        if _ESTIMATE_ERROR * at_most < capacity:
            return
        activations = self._count_kept(batch, self._program(batch).execution)
        needed = self._least_memory + activations / microbatches
        if capacity / _ESTIMATE_ERROR < needed < capacity * _ESTIMATE_ERROR:
            if sharding.platform(self.mesh) != "cpu":
                return  # an accelerator reports a lack of memory, where a CPU's process is killed
            needed = device_memory(self.trace(batch).lower().compile())
        if needed > capacity:
            raise ConfigError(
                f"A batch in rows of {length:,} takes about {needed / 2**30:,.0f} GiB on each"
                f" device, which has {capacity / 2**30:,.0f}. Lower {key}, or take the same batch"
                " in microbatches with a higher train.accumulation."
            )

    @functools.cached_property
    def frozen(self) -> Params | None:
        return sharding.place_everywhere(self.mesh, self.objective.frozen)

    def step(
        self, state: State, batch: Batch, stop: Numbers, step: np.int32
    ) -> tuple[State, Report]:
        """`state` is donated. The new state may have its layers apart: see `as_stored`.

        `stop` rides along with the batch, so that all hosts learn of a signal at one step.
        """
        program = self._program(batch)
        if (is_apart := layer_stacks.is_unstacked(program.state)) != layer_stacks.is_unstacked(
            state
        ):
            change = _apart if is_apart else layer_stacks.stack
            old, state = state, sharding.jit(change, out_shardings=_shardings(program.state))(state)
            for array in jax.tree.leaves(old):
                array.delete()
        return program.call(state, self.frozen, batch, stop, self._seed, step)

    def as_stored(self, state: State) -> State:
        return self._stack(state) if layer_stacks.is_unstacked(state) else state

    def trace(self, batch: Shapes) -> jax.stages.Traced:
        """The step for a batch of these shapes, ready to be lowered for any platform."""
        stop = jax.ShapeDtypeStruct(jax.tree.leaves(batch)[0].shape[:1], jnp.int32)
        program = self._program(batch)
        inputs = batch, stop, self._seed, np.int32(0)
        return program.call.trace(program.state, self.objective.frozen, *inputs)

    def describe_execution(self, batch: Shapes) -> str:
        """In words, how the step is arranged for a batch of these shapes."""
        return _REMAT_IN_WORDS[self._program(batch).execution.remat]

    def _sharded(self, shapes: State) -> State:
        def of_weights(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if self.config.train.sharding == "fsdp":
                return leaf.update(sharding=sharding.fully_sharded(self.mesh, leaf.shape))
            return leaf.update(sharding=sharding.replicated(self.mesh))

        return State(
            jax.tree.map(of_weights, shapes.params),
            jax.tree.map(of_weights, shapes.optimizer),
            jax.tree.map(lambda x: x.update(sharding=sharding.by_rows(self.mesh)), shapes.rows),
        )

    def _program(self, batch: Shapes) -> _Program:
        shapes = tuple(leaf.shape for leaf in jax.tree.leaves(batch))
        if shapes not in self._programs:
            count = functools.partial(self._count_kept, batch)
            # A checkpoint of unrolled layers needs room for a second, stacked copy of the state.
            twice = 2 * bytes_on_a_device(self.abstract_state) + 4 * count_params(
                self.objective.frozen
            )
            memory = self._fixed_memory(), twice if self.may_unroll else math.inf
            chosen = fastest_execution(self.config.train, self.mesh, count, *memory)
            state = self.abstract_state
            if chosen.unroll:
                state = self._sharded(jax.eval_shape(lambda: _apart(self._init(self._seed))))
            rows, everywhere = sharding.by_rows(self.mesh), sharding.replicated(self.mesh)
            layout = _shardings(state)
            call = sharding.jit(
                functools.partial(self._step, chosen, layout),
                in_shardings=(layout, everywhere, rows, rows, everywhere, everywhere),
                out_shardings=(layout, everywhere),
                donate_argnums=0,
            )
            self._programs[shapes] = _Program(chosen, state, call)
        return self._programs[shapes]

    def _fixed_memory(self) -> int:
        """The bytes that a device holds for a batch of any size."""
        params, frozen = self.abstract_state.params, self.objective.frozen
        sums = bytes_on_a_device(params) * (self.config.train.accumulation > 1)
        rounded = 2 * count_params(params)  # for the products, and whole even under FSDP
        return self._least_memory + sums + rounded + 4 * count_params(frozen)

    def _count_kept(self, batch: Shapes, execution: Execution) -> int:
        """The bytes that the loss keeps for its gradient."""

        def kept(frozen: Params | None, batch: Batch) -> list[Array]:
            state, keys = self._init(self._seed), _keys(self._seed, 0)
            inputs = {"carry": state.rows["carry"], "batch": batch, "keys": keys}
            whole = self._loss(execution, frozen, UsedRows(state.params, {}))
            loss = functools.partial(whole.loss, **inputs)
            return kept_for_gradient(loss, state.params, frozen, execution.remat)

        arrays = jax.eval_shape(kept, self.objective.frozen, batch)
        return sum(array.size * array.dtype.itemsize for array in arrays)

    def _init(self, seed: Array | np.uint32) -> State:
        params = self.objective.init(_key(seed, 0))
        carry = self.objective.init_carry(self.config.train.batch_size)
        return State(params, self._optimizer.init(params), {"carry": carry})

    def _loss(self, execution: Execution, frozen: Params | None, used: UsedRows) -> Differentiated:
        objective = self.objective.with_execution(execution)

        def forward(params: Params, carry: Carry, batch: Batch, keys: Keys) -> Outcome:
            params = used.as_tables(layer_stacks.stack(params))
            return objective(params | {"frozen": frozen}, carry, batch, keys)

        return Differentiated(forward, self.objective.loss_weights, self.objective.sums_gradients)

    def _step(
        self,
        execution: Execution,
        layout: State,
        whole: State,
        frozen: Params | None,
        batch: Batch,
        stop: Array,
        seed: Array,
        step: Array,
    ) -> tuple[State, Report]:
        keys, is_sparse = _keys(seed, step), rests_without_gradient(self.config.optimizer)
        used = UsedRows(whole.params, self.objective.rows_used(batch, keys) if is_sparse else {})
        state, parts = used.take(whole), self.config.train.accumulation
        gradients, found = self._loss(execution, frozen, used).gradient(
            state.params, state.rows["carry"], batch, keys, parts, layout.params
        )
        with jax.named_scope("optimizer"):  # for profiles and plans
            updates, optimizer = self._optimizer.update(gradients, state.optimizer, state.params)
            params, norm = optax.apply_updates(state.params, updates), optax.tree.norm(gradients)
            applied = jnp.isfinite(norm) & jnp.isfinite(found.loss)
            new = State(params, optimizer, {"carry": found.carry})
            state = jax.tree.map(functools.partial(jnp.where, applied), new, state)
        report = {"loss": found.loss, **found.terms, "gradient_norm": norm}
        return used.put(whole, state), report | {"applied": applied, "stop": stop.max()}


def _key(seed: Array | np.uint32, purpose: int) -> Array:
    return jax.random.fold_in(jax.random.key(seed), purpose)


def _keys(seed: Array | np.uint32, step: Array | int) -> Keys:
    return Keys(*jax.random.split(jax.random.fold_in(_key(seed, 1), step)))


def _shardings(state: State) -> State:
    return jax.tree.map(lambda leaf: leaf.sharding, state)
