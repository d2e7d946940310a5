"""Weights for the labels in a loss, so that a rare label can count for more."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Annotated, Literal

import numpy as np
from flax.traverse_util import flatten_dict
from jaxtyping import Float
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from jaxemb.errors import ConfigError
from jaxemb.tasks.data.labels import Labels
from jaxemb.tasks.task_config import TaskConfig

_MIN_WEIGHT, _MAX_WEIGHT = 1e-6, 1e6
Weight = Annotated[float, Field(ge=_MIN_WEIGHT, le=_MAX_WEIGHT)]
Weights = Float[np.ndarray, "labels"]


class WeightedConfig(TaskConfig):
    labels: tuple[str, ...] = ()
    class_weights: Literal["balanced"] | dict[str, Weight] | tuple[Weight, ...] | None = None
    """By name, where a label that is left out has 1, or a list in the order of the labels."""

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _in_one_of_its_forms(cls, given: object, validate: ValidatorFunctionWrapHandler) -> object:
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
