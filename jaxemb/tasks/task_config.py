"""The `task` section of a fine-tuning config. A kind of task adds its own keys in a subclass."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float
from pydantic import Field, NonNegativeFloat, ValidationError, field_validator, model_validator

from jaxemb.checkpoint import migrations
from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.config import Config
from jaxemb.errors import ConfigError
from jaxemb.models.heads.bilstm import BiLSTMConfig
from jaxemb.models.heads.window import WindowConfig
from jaxemb.models.model_config import Dropout, Width
from jaxemb.tasks.data.labels import Labels

_MIN_WEIGHT, _MAX_WEIGHT = 1e-6, 1e6
Weight = Annotated[float, Field(ge=_MIN_WEIGHT, le=_MAX_WEIGHT)]
Weights = Float[np.ndarray, "labels"]


class TaskConfig(Config):
    # A few epochs of a small table end before a new head has learnt anything.
    MIN_STEPS: ClassVar[int] = 200
    MAX_EPOCHS: ClassVar[int] = 100

    kind: str
    method: Literal["full", "features", "window"] = "full"
    metric: str = "auto"
    dropout: Dropout | None = None
    add_markers: bool = False
    lm_weight: NonNegativeFloat = 0.0
    concat_pooling: bool = False
    head_width: Width | None = None
    bilstm: BiLSTMConfig = BiLSTMConfig()
    window: WindowConfig = WindowConfig()

    @model_validator(mode="before")
    @classmethod
    def _without_unset_keys_of_other_kinds(cls, settings: object) -> object:
        if not isinstance(settings, dict):
            return settings
        return migrations.without_keys_of_other_kinds(settings, set(cls.model_fields))

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method != "features" and self.bilstm != BiLSTMConfig():
            raise ValueError("task.bilstm needs task.method=features")
        if self.method != "window" and self.window != WindowConfig():
            raise ValueError("task.window needs task.method=window")
        if self.method != "full" and (self.add_markers or self.lm_weight):
            raise ValueError("task.add_markers and task.lm_weight need task.method=full")
        if self.method != "full" and self.concat_pooling:
            raise ValueError("task.concat_pooling needs task.method=full")
        if self.head_width and not self.concat_pooling:
            raise ValueError("task.head_width needs task.concat_pooling=true")
        return self

    @classmethod
    def stored_in(cls, spec: TaskSpec) -> Self:
        """A kind's own settings, read back from a model. The others are left at their defaults."""
        own = cls.model_fields.keys() - TaskConfig.model_fields.keys()
        stored = {key: value for key, value in spec if key in own} | (spec.model_extra or {})
        return cls.parse({"kind": spec.kind, **stored}, "The model's task")

    def own_settings(self) -> dict[str, object]:
        """The keys that a kind adds. They are stored with the model, in its `TaskSpec`."""
        return {key: value for key, value in self if key not in TaskConfig.model_fields}


class WeightedConfig(TaskConfig):
    """For a kind with labels, whose weights in the loss let a rare one count for more."""

    labels: tuple[str, ...] = ()
    class_weights: Literal["balanced"] | dict[str, Weight] | tuple[Weight, ...] | None = None
    """By name, where a label that is left out has 1, or a list in the order of the labels."""

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _in_one_of_its_forms(cls, given: object, validate: Callable[[object], object]) -> object:
        try:
            # A config takes a dot in a label's name for a level of nesting.
            return validate(flatten_dict(given, sep=".") if isinstance(given, dict) else given)
        except ValidationError:
            raise ValueError(
                f"expected 'balanced', or weights such as {{spam: 5}} or [1, 5], each from"
                f" {_MIN_WEIGHT:g} to {_MAX_WEIGHT:g}, not {given!r:.60}"
            ) from None

    def weights(self, counts: Counter[str], balanced: Callable[[int], float]) -> Weights | None:
        """One for each label. `balanced` gives the weight of a label that occurs so many times."""
        given = self.class_weights
        if given is None:
            return None
        weights = np.ones(len(self.labels), np.float32)
        if isinstance(given, Mapping):
            labels = Labels(self.labels)
            for label, weight in given.items():
                weights[labels.number(label, "task.class_weights")] = weight
        elif given == "balanced":
            for label, count in counts.items():
                weights[self.labels.index(label)] = balanced(count)
        elif len(given) == len(weights):
            weights[:] = given
        else:
            raise ConfigError(
                f"task.class_weights has {len(given)} weight(s), and there are {len(weights)}"
                f" labels. Give one for each, or name them, as in {{{self.labels[-1]}: 5}}."
            )
        return weights

    def softmax_weights(self, counts: Counter[str]) -> Weights | None:
        """Balanced as in scikit-learn: each label that occurs has the same weight in all."""
        return self.weights(counts, lambda count: counts.total() / (len(counts) * count))
