"""From packed rows to a vector for each text of the whole batch, and from those to a loss."""

import copy
import functools
from collections.abc import Callable
from typing import Self, TypedDict

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxemb.checkpoint.sentence_modules import STEPS_HEAD, Dense, Mode, SentenceModules
from jaxemb.devices import sharding
from jaxemb.layers.basic import gelu, unit_vectors
from jaxemb.layers.dropout import microbatch_key
from jaxemb.models.architecture import ModelModule, Params, States
from jaxemb.models.registry import init_model, layers_at
from jaxemb.models.transformer.encoder import positions_in_segments
from jaxemb.tasks.contrastive.comparisons import Targets, Vectors
from jaxemb.tasks.row_layouts import Arrays
from jaxemb.training.loss import (
    Carry,
    Execution,
    Keys,
    Loss,
    Outcome,
    Score,
    split_into_microbatches,
)

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": jax.nn.identity,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": gelu,
    "Sigmoid": jax.nn.sigmoid,
    "SiLU": jax.nn.silu,
}


class VectorBatch(TypedDict):
    rows: Arrays
    """As `Packing` fills them. A token that is pooled has its text's number as its target."""
    targets: Targets


class VectorLoss(Loss[VectorBatch]):
    """Every text is compared with the whole batch, however that is sharded or accumulated."""

    caches_gradients = True

    def __init__(
        self,
        module: ModelModule,
        modules: SentenceModules,
        compare: Callable[[Vectors, Targets], Score],
        num_texts: int,
        num_microbatches: int,
    ):
        self._module, self._modules, self._compare = module, modules, compare
        self._num_texts, self._num_microbatches = num_texts, num_microbatches
        self.loss_weights = {"task_loss": 1.0}

    def with_execution(self, execution: Execution) -> Self:
        other = copy.copy(self)
        other._module = execution.applied_to(self._module)
        return other

    def without_caching(self) -> Self:
        other = copy.copy(self)
        other._num_microbatches = 1
        return other

    def init(self, key: jax.Array) -> Params:
        steps = jax.tree.map(jnp.zeros_like, self._modules.step_params())
        heads = {STEPS_HEAD: steps} if steps else {}
        return {"model": init_model(self._module.config, key), "heads": heads}

    def __call__(
        self, params: Params, carry: Carry, batch: VectorBatch, keys: Keys | None
    ) -> Outcome:
        pooled = self._pool_in_turn(params["model"], batch["rows"], keys.dropout if keys else None)
        # A text's vector is zero on each device but its own, so the sum gathers them all.
        vectors = self._after_pooling(params, sharding.sum_over_devices(pooled))
        return Outcome({"task_loss": self._compare(vectors, batch["targets"])}, {})

    def _pool_in_turn(self, params: Params, rows: Arrays, key: Array | None) -> Vectors:
        """Gradient caching (Gao et al. 2021), which is rematerialization of each microbatch.

        The forward pass keeps only the vectors. Given their gradient, the backward pass runs each
        microbatch again. Dropout is the same both times, and the same as in an undivided batch.
        """
        count = self._num_microbatches
        if count == 1:
            return self._pool(params, rows, key)

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def add(total: Vectors, inputs: tuple[Array, Arrays]) -> tuple[Vectors, None]:
            index, microbatch = inputs
            own_key = None if key is None else microbatch_key(key, index, count)
            return total + self._pool(params, microbatch, own_key), None

        dim = len(self._modules.modes) * self._module.config.traits().dim
        inputs = jnp.arange(count), split_into_microbatches(rows, count)
        return jax.lax.scan(add, jnp.zeros((self._num_texts, dim)), inputs)[0]

    def _pool(self, params: Params, rows: Arrays, key: Array | None) -> Vectors:
        last_layer = [self._module.config.traits().depth]
        inputs = rows["tokens"], rows["segment_ids"], rows["type_ids"]
        (states,) = layers_at(self._module, params, last_layer, *inputs, key)
        texts = jnp.where(rows["groups"] > 0, rows["targets"], self._num_texts)
        positions = positions_in_segments(jnp.asarray(rows["segment_ids"]))
        pool = functools.partial(_pool_texts, states, texts, positions, self._num_texts)
        return jnp.concatenate([pool(mode) for mode in self._modules.modes], axis=1)

    def _after_pooling(self, params: Params, vectors: Vectors) -> Vectors:
        modules = self._modules.with_step_params(params["heads"].get(STEPS_HEAD, {}))
        with jax.default_matmul_precision("float32"):
            for step in modules.steps:
                if isinstance(step, Dense):
                    vectors = step(vectors, _ACTIVATIONS)
                else:
                    vectors = unit_vectors(vectors)
        return vectors[:, : modules.truncate_dim]

    def flops_per_token(self, length: int) -> float:
        return self._module.config.flops_per_token(length)


def _pool_texts(
    states: States,
    texts: Int[Array, "rows length"],
    positions: Int[Array, "rows length"],
    count: int,
    mode: Mode,
) -> Vectors:
    """A token whose text is `count` is left out. A text with no token here gets zeros."""
    states, texts, positions = (
        states.reshape(-1, states.shape[-1]),
        texts.ravel(),
        positions.ravel(),
    )
    if mode == "max":
        return jnp.nan_to_num(jax.ops.segment_max(states, texts, count), neginf=0)
    weights = jnp.ones(len(texts))
    if mode == "weighted":
        weights += positions
    if mode in ("first", "last"):
        extreme = jax.ops.segment_min if mode == "first" else jax.ops.segment_max
        weights *= positions == extreme(positions, texts, count + 1)[texts]
    totals = jnp.maximum(jax.ops.segment_sum(weights, texts, count), 1)[:, None]
    sums = jax.ops.segment_sum(weights[:, None] * states, texts, count)
    return sums / (jnp.sqrt(totals) if mode == "sqrt_length" else totals)
