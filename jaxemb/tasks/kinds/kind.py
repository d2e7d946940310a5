"""What a kind of task provides. The rest of jaxemb reaches every kind through this class."""

import abc
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, NotRequired, TypedDict, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PyTree

from jaxemb.batching.truncation import truncate_pair
from jaxemb.checkpoint.task_spec import HubClass, TaskSpec, Value
from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Params
from jaxemb.models.heads.task_head import TaskHead
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.data.examples import Example, Label, Passage
from jaxemb.tasks.data.labels import Labels, abridged
from jaxemb.tasks.items import HeadScores, Item, TaskBatch, TaskTemplate, Tokenized
from jaxemb.tasks.metrics.scores import Scores
from jaxemb.tasks.row_layouts import Packing
from jaxemb.tasks.task_config import TaskConfig, Weights
from jaxemb.text.words import Text, as_string
from jaxemb.training.loss import Score, classify

Prediction = Mapping[str, object]
"""What the user gets for an input. Each kind lists its keys in a `TypedDict`."""

Gold = TypeVar("Gold")
Predicted = TypeVar("Predicted", bound=Prediction)


class Kind(abc.ABC, Generic[Label, Gold, Predicted]):
    """A head scores every position of a packed row. A kind says which of them count, and how.

    `Label` is a label as it is read, and `Gold` is that label in the model's terms.
    """

    Config: ClassVar[type[TaskConfig]] = TaskConfig
    Reader: ClassVar[type[ExampleReader]] = ExampleReader
    hub_class: ClassVar[HubClass | None] = None
    """What an export is in transformers. Without one, only the jaxemb format holds the model."""
    is_summary: ClassVar[bool] = False
    """Whether a position's scores stand for a whole text."""
    decoder_names: ClassVar[tuple[str, ...]] = ()
    """The keys that `init_decoder` may give."""

    def __init__(self, spec: TaskSpec, template: TaskTemplate):
        self.spec, self.template = spec, template
        self.labels = Labels(spec.labels, spec.numbered_labels, spec.legacy_labels)
        self.config = self.Config.stored_in(spec)
        self.truncated: Counter[str] = Counter()
        """How many "examples", and how many "tokens" of them, `items` has had to truncate."""
        self.class_weights: Weights | None = None
        self.initial_bias: np.ndarray | None = None
        """The bias that a new head's output layer starts with. None leaves it at 0."""

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Label]]) -> TaskSpec:
        """The spec with what must be found from the training data, such as the labels."""
        return spec

    @classmethod
    def for_head(cls, spec: TaskSpec) -> TaskSpec:
        """The spec for training, once the shape of its head is known."""
        return spec

    @classmethod
    def continuing(
        cls, spec: TaskSpec, before: TaskSpec, heads: Params
    ) -> tuple[TaskSpec, Params] | None:
        """The spec and heads with which to train an earlier head further, or None to start anew."""
        return spec, heads

    @classmethod
    def for_scoring(cls, spec: TaskSpec, examples: Sequence[Example[Label]]) -> TaskSpec:
        """The spec with which a finished model is scored on these examples."""
        return spec

    @classmethod
    def for_preset(cls, spec: TaskSpec, preset: TaskConfig) -> TaskSpec:
        """The spec with what a preset knows and a published model does not: its labels."""
        labels = dict(preset).get("labels", ())
        if len(labels) != len(spec.labels):
            return spec
        if all(label.startswith("LABEL_") for label in spec.labels):
            return spec.replace(labels=labels)
        # The model may have the preset's labels in another order, and files number the preset's.
        by_folded = {label.casefold(): label for label in spec.labels}
        if by_folded.keys() == {label.casefold() for label in labels}:
            return spec.replace(numbered_labels=[by_folded[label.casefold()] for label in labels])
        return spec

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[Label]]) -> str:
        """A few words on the labels of the training data, for the log."""
        return f"{len(spec.labels)}: {abridged(spec.labels, 10)}" if spec.labels else ""

    @classmethod
    def brief(cls, prediction: Predicted) -> Prediction:
        """As much of a prediction as suits a row of a table in a terminal."""
        return {
            key: value for key, value in prediction.items() if not isinstance(value, list | dict)
        }

    @classmethod
    def with_values(cls, prediction: Predicted, values: Mapping[str, Value]) -> Prediction:
        """A prediction with these values, such as integers, in place of the labels' names."""
        return prediction

    def adapt_to_labels(self, gold: Sequence[Gold]) -> None:
        """Set any `class_weights` and `initial_bias`, from the training examples' labels."""

    def text_of(self, passage: Passage) -> Text:
        """What the backbone tokenizes."""
        return Text.of(passage)

    def packing(self, shortest_row: int) -> Packing:
        """How items lie in rows, and so what the head reads and what `loss` and `decode` get."""
        return Packing(shortest_row)

    @property
    def outputs(self) -> int:
        """How many scores the head gives at each position."""
        return len(self.spec.labels) or 1

    def head(self, dropout: float, dtype: DTypeLike) -> nn.Module:
        """A module that is called as `head(states, segment_ids, deterministic)`."""
        return TaskHead(self.outputs, self.spec.head_shape, dropout, dtype)

    def init_decoder(self, key: jax.Array) -> Params:
        """Any parameters that `loss` and `decode` need besides the scores, such as a CRF's."""
        return {}

    @property
    @abc.abstractmethod
    def metrics(self) -> Sequence[str]:
        """The scores that can pick the best checkpoint, the usual one first."""

    @abc.abstractmethod
    def gold(self, example: Example[Label]) -> Gold:
        """The example's label in the model's terms, or an error that names its line."""

    @abc.abstractmethod
    def items(self, example: Example[Label], tokens: Tokenized, with_targets: bool) -> list[Item]:
        """What the network reads for an example."""

    @abc.abstractmethod
    def loss(self, scores: PyTree[Array], batch: TaskBatch, decoder: Params) -> Score:
        """From what the head gives: as a rule `HeadScores`, read where `batch["groups"]` is set."""

    @abc.abstractmethod
    def decode(
        self,
        example: Example[Label],
        outputs: Sequence[tuple[Item, PyTree[np.ndarray]]],
        decoder: Params,
    ) -> Predicted:
        """From each item with its share of what the head gave: as a rule, `Outputs`."""

    @abc.abstractmethod
    def score(self, predictions: Sequence[Predicted], gold: Sequence[Gold]) -> Scores: ...


class Texts(TypedDict):
    text: str
    text_pair: NotRequired[str]


def texts_of(example: Example) -> Texts:
    texts = Texts(text=as_string(example.text))
    if example.others:
        texts["text_pair"] = as_string(example.others[0])
    return texts


class WholeTexts(Kind[Label, Gold, Predicted]):
    """The text is joined with each of the others in turn, and each is scored at one position."""

    is_summary = True

    @abc.abstractmethod
    def targets(self, example: Example[Label]) -> np.ndarray:
        """One row for each position that is scored."""

    def items(self, example: Example[Label], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template, first = self.template, tokens[example.text].ids
        room = template.room(self.spec.length, bool(example.others))
        segments, lost = [], 0
        if not example.others:
            segments.append(template.segment(first[:room]))
            lost = max(len(first) - room, 0)
        for other in example.others:
            second = tokens[other].ids
            kept = truncate_pair(first, second, room, favour_first=True)
            segments.append(template.segment(*kept))
            lost += max(len(first) + len(second) - room, 0)
        self.truncated.update(examples=int(lost > 0), tokens=lost)

        bounds = np.cumsum([0, *(len(segment.tokens) for segment in segments)])
        is_read_at_end = template.causal or template.summary_last
        positions = bounds[1:] - 1 if is_read_at_end else bounds[:-1]
        return [Item(segments, positions, self.targets(example) if with_targets else None)]


def class_loss(scores: HeadScores, batch: TaskBatch, weights: Weights | None) -> Score:
    """The cross-entropy of a label at each position. As in torch, weights make a weighted mean."""
    counts: Numbers = batch["groups"] > 0
    if weights is not None:
        # The step divides by a sum of at least 1. A weighted mean does not depend on the scale.
        counts = counts * jnp.asarray(weights / weights.min())[batch["targets"]]
    return classify(scores, batch["targets"], counts)[0]


def choice_loss(
    scores: Float[Array, "rows length picks"],
    is_right: Float[Numbers, "rows length picks"],
    groups: Int[Numbers, "rows length"],
) -> Score:
    """The cross-entropy of picking one position among those of a group."""
    same_group = (groups[:, :, None] == groups[:, None, :])[..., None]
    totals = nn.logsumexp(jnp.where(same_group, scores[:, None], -1e30), axis=2)
    return Score.of(totals - scores, is_right)


def softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis=-1, keepdims=True)
