"""What a model fine-tuned for a task stores beside its parameters."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, TypeAdapter, model_validator

from jaxemb.checkpoint import migrations
from jaxemb.errors import ConfigError
from jaxemb.formats.reading import RecordOptions
from jaxemb.models.heads.bilstm import BiLSTMConfig
from jaxemb.models.heads.task_head import HeadShape
from jaxemb.models.heads.window import WindowConfig

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
LabelType = Literal["str", "int", "float", "bool"]
"""Labels are text inside jaxemb, and are given back in the type that the user's table had."""
Value = str | int | float | bool
_TYPES: dict[LabelType, type[Value]] = {"bool": bool, "int": int, "float": float, "str": str}


class HubClass(NamedTuple):
    """A task's head as transformers knows it."""

    name: Literal[
        "SequenceClassification", "TokenClassification", "QuestionAnswering", "MultipleChoice"
    ]
    """What follows `AutoModelFor`."""
    problem_type: ProblemType | None = None
    """What the scores of a sequence classifier mean."""


class TaskSpec(HeadShape):
    """All that reading and writing a head needs, so that they need not know the kinds of task.

    Keys that are not listed here are the settings of one kind, which checks them itself.
    """

    model_config = ConfigDict(extra="allow")

    kind: str | None = None
    """A key of `tasks.kinds.KINDS`. A published model has none, and is known by `hub_class`."""
    hub_class: HubClass | None = None
    """None if transformers has no such head."""
    labels: tuple[str, ...] = ()
    label_type: LabelType = "str"
    """The type in which `predict` gives the labels."""
    numbered_labels: tuple[str, ...] = ()
    """The labels in the order in which the data set numbers them, if that is known."""
    legacy_labels: bool = False
    """Whether labels and answers are read as in the release that began the run."""
    target_mean: float = 0.0
    target_scale: PositiveFloat = 1.0
    """In the user's units, a regression head's output is `output * target_scale + target_mean`."""
    longest_answer: PositiveInt | None = None
    """The characters in the longest answer of the training data."""
    length: int = Field(ge=8, le=65_536)
    """The most tokens that the model reads at once, special tokens included."""
    pairs: bool | None = None
    """Whether an example has two texts. A published model does not say."""
    predicates: bool = False
    crf: bool = False
    no_answer: bool = False
    """Whether a question may have no answer."""
    columns: RecordOptions = RecordOptions()
    """The columns that training read. They are tried first for later files."""
    bilstm: BiLSTMConfig | None = None
    """The task model above frozen features. Without one, the head is on the language model."""
    window: WindowConfig | None = None
    """The task model that reads a window of words, with no language model."""
    words: tuple[str, ...] = ()
    """The words that either task model learns a vector for."""
    static_words: tuple[str, ...] = ()
    """The words that it has a GloVe or word2vec vector for."""

    @model_validator(mode="before")
    @classmethod
    def _with_hub_class(cls, stored: object) -> object:
        return migrations.with_hub_class(stored) if isinstance(stored, dict) else stored

    @property
    def head_shape(self) -> HeadShape:
        return HeadShape(**{key: value for key, value in self if key in HeadShape.model_fields})

    @property
    def name(self) -> str | None:
        """What messages call the task."""
        return self.kind or (self.hub_class.name if self.hub_class else None)


def type_of_labels(cells: Iterable[object]) -> LabelType:
    """The type that a column's labels share. Each cell is a label or a list of labels."""
    lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
    found = {type(label) for labels in lists for label in labels if label is not None}
    if found == {int, float}:
        return "float"
    return next((name for name, kind in _TYPES.items() if found == {kind}), "str")


def label_values(labels: Sequence[str], label_type: LabelType) -> dict[str, Value]:
    """What each label is predicted as. Names, such as "spam", become their numbers from 0."""
    converter = TypeAdapter[Value](_TYPES[label_type])

    def converted(given: Iterable[str | int]) -> list[Value]:
        values = []
        for label in given:
            with contextlib.suppress(ValueError):
                values.append(converter.validate_python(label))
        return values

    values = converted(labels) or converted(range(len(labels)))
    if len(set(values)) < len(labels):
        raise ConfigError(
            f"data.label_type={label_type} cannot tell the labels {', '.join(labels[:10])} apart."
            " Set it to str."
        )
    return dict(zip(labels, values, strict=True))
