"""What each kind of task provides. The network is the same for all: scores at every place."""

import abc
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.models.base import Params
from jaxemb.tasks.examples import Example, Passage
from jaxemb.tasks.items import Item, Template, Tokens
from jaxemb.tasks.labels import Labels
from jaxemb.tasks.scores import Scores
from jaxemb.training.loss import Score

Prediction = dict[str, Any]
Cut = Mapping[Passage, Tokens]
Outputs = Sequence[tuple[Item, Float[np.ndarray, "places outputs"]]]


class Kind(abc.ABC):
    is_summary = False
    """Whether a place's scores stand for a whole text."""

    def __init__(self, spec: TaskSpec, template: Template):
        self.spec, self.template, self.labels = spec, template, Labels(spec.labels)
        self.cut_short: Counter[str] = Counter()
        """How many examples, and how many tokens of them, `items` has had to cut."""

    @classmethod
    def complete(cls, spec: TaskSpec, examples: Sequence[Example]) -> TaskSpec:
        """The spec, with what must be found from the data."""
        return spec

    @property
    @abc.abstractmethod
    def metrics(self) -> Sequence[str]:
        """The scores that can pick the best checkpoint, the usual one first."""

    @abc.abstractmethod
    def gold(self, example: Example) -> Any:
        """The example's label in the model's terms, or an error that names its line."""

    @abc.abstractmethod
    def items(self, example: Example, cut: Cut, with_targets: bool) -> list[Item]: ...

    @abc.abstractmethod
    def loss(self, scores: Float[Array, "rows length outputs"], batch: Any, heads: Params) -> Score:
        """From the scores at the places that `batch["groups"]` marks."""

    @abc.abstractmethod
    def decode(self, example: Example, outputs: Outputs, heads: Params) -> Prediction: ...

    @abc.abstractmethod
    def score(self, predictions: Sequence[Prediction], gold: Sequence[Any]) -> Scores: ...


def choice_loss(
    scores: Float[Array, "rows length picks"],
    is_right: Float[Array, "rows length picks"],
    groups: Int[Array, "rows length"],
) -> Score:
    """The cross-entropy of picking one place among those of a group."""
    together = (groups[:, :, None] == groups[:, None, :])[..., None]
    totals = nn.logsumexp(jnp.where(together, scores[:, None], -1e30), axis=2)
    return Score.of(totals - scores, is_right)


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)
