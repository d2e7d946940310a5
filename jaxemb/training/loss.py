"""What the training step needs from whatever it trains."""

import abc
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxemb.layers.basic import Numbers
from jaxemb.layers.execution import Layout, RematPolicy
from jaxemb.models.architecture import ModelModule, Params

Batch = Mapping[str, Any]
"""Arrays whose first axis is the rows of the batch."""
Carry = Any
"""A tree of arrays by row, whose form is each objective's own."""


class Score(NamedTuple):
    """A mean, kept as a sum and a weight so that microbatches and devices add up exactly."""

    total: Float[Array, ""]
    weight: Float[Array, ""]

    @classmethod
    def of(cls, values: Float[Array, "..."], weights: Numbers) -> "Score":
        return cls(jnp.where(weights > 0, values * weights, 0).sum(), weights.sum())


class Outcome(NamedTuple):
    losses: dict[str, Score]
    """The loss is the sum of these means, each times the objective's `loss_weights`."""
    metrics: dict[str, Score]
    """Computed only in evaluation."""
    carry: Carry = None
    """What each row hands on to the next step."""


class Keys(NamedTuple):
    dropout: jax.Array
    shared: jax.Array
    """This one is the same for every microbatch of a step."""


class Execution(NamedTuple):
    """The arguments that a step chooses for its modules. They change speed and memory alone."""

    layout: Layout
    remat: RematPolicy = "save_matmuls"
    unroll: bool = False

    def applied_to(self, module: ModelModule) -> ModelModule:
        return module.clone(layout=self.layout, remat=self.remat, unroll=self.unroll)


B = TypeVar("B", bound=Batch)
Tree = TypeVar("Tree")


class Loss(abc.ABC, Generic[B]):
    """What the training step minimises."""

    loss_weights: dict[str, float]
    sums_gradients = False
    """Whether the learning rate is for each example, so that their gradients are summed."""
    caches_gradients = False
    """Whether it needs the whole batch at once, and so takes the microbatches in turn itself."""
    frozen: Params | None = None
    """Parameters that the loss reads, as `params["frozen"]`, but that are not trained or saved."""

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Params: ...

    @abc.abstractmethod
    def with_execution(self, execution: Execution) -> Self:
        """A copy whose modules run in this way."""

    def without_caching(self) -> Self:
        """The same loss on the whole batch at once, by which a microbatch's memory is estimated."""
        return self

    def init_carry(self, batch_size: int) -> Carry:
        return None

    def rows_used(self, batch: B, keys: Keys) -> dict[str, Numbers]:
        """For sparse updates: the ids of the rows that a step reads, by their table's path.

        The loss may then do nothing with such a table but index it.
        """
        return {}

    @abc.abstractmethod
    def __call__(self, params: Params, carry: Carry, batch: B, keys: Keys | None) -> Outcome:
        """Without keys, this is evaluation: no dropout, and no sampling in the loss."""

    @abc.abstractmethod
    def flops_per_token(self, length: int) -> float:
        """The FLOPs of a training step's matmuls, forward and backward."""


def split_into_microbatches(rows: Tree, count: int) -> Tree:
    """A microbatch takes every n-th row, so that no row has to move to another device."""
    return jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), rows)


@jax.custom_jvp
def cross_entropy(logits: Float[Array, "... classes"], labels: Numbers) -> Float[Array, "..."]:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


@cross_entropy.defjvp
def _cross_entropy_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    """The gradient in one pass. JAX's own would store it, to scatter the labels' share into it."""
    logits, labels = primals
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    losses = log_total[..., 0] - logits.sum(axis=-1, where=is_label)
    gradient = jnp.exp(logits - log_total) - is_label
    return losses, (gradient * tangents[0]).sum(axis=-1)


def classify(
    logits: Float[Array, "... classes"], labels: Numbers, weights: Numbers
) -> tuple[Score, Score]:
    """The cross-entropy and the accuracy."""
    losses = cross_entropy(logits, labels)
    return Score.of(losses, weights), Score.of(logits.argmax(axis=-1) == labels, weights)


def dropout_arguments(keys: Keys | None) -> dict[str, Any]:
    """The arguments of `apply` that turn dropout on for training and off for evaluation."""
    return {"deterministic": keys is None, "rngs": {"dropout": keys.dropout} if keys else {}}
