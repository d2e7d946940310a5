"""A number for a text or a pair."""

import math
import re
from collections.abc import Sequence
from typing import NotRequired

import numpy as np

from jaxemb.checkpoint.task_spec import HubClass, TaskSpec
from jaxemb.errors import InputError
from jaxemb.models.architecture import Params
from jaxemb.tasks.data.columns import UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.items import HeadScores, Outputs, TaskBatch
from jaxemb.tasks.kinds.kind import Prediction, Texts, WholeTexts, texts_of
from jaxemb.tasks.metrics.scores import Scores, regression_scores
from jaxemb.training.loss import Score

_MAX_TARGET = 1e30  # An export scales float32 weights by the targets, and they must not overflow.
# A head with no bias can learn a mean of up to so many standard deviations of the targets.
_LEARNABLE_MEAN = 5
# These norms of the last layer's weights suit training. A new layer's are 0.1 to 1.
_MIN_NORM, _MAX_NORM = 0.02, 20


class NumberReader(ExampleReader):
    usual_columns = UsualColumns(labels=("label", "score", "value", "target"))


class Estimate(Texts):
    value: NotRequired[float]
    scores: NotRequired[dict[str, float]]
    """In place of `value`, from a published head that gives several numbers."""


class Regression(WholeTexts[str, float, Estimate]):
    """The head learns standardised targets. All that leaves it is in the user's units."""

    Reader = NumberReader
    hub_class = HubClass("SequenceClassification", "regression")
    metrics = ("spearman", "pearson")

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[str]]) -> TaskSpec:
        if spec.legacy_labels:
            return spec
        targets = np.array([_number(example) for example in examples])
        scale = targets.std() if np.ptp(targets) else 1
        return spec.replace(target_mean=float(targets.mean()), target_scale=float(scale))

    @classmethod
    def for_head(cls, spec: TaskSpec) -> TaskSpec:
        """An export adds the mean through the head's bias, which the GPT families lack."""
        mean, scale = spec.target_mean, spec.target_scale
        if spec.bias or abs(mean) > _LEARNABLE_MEAN * scale:
            return spec
        return spec.replace(target_mean=0, target_scale=math.hypot(mean, scale))

    @classmethod
    def continuing(
        cls, spec: TaskSpec, before: TaskSpec, heads: Params
    ) -> tuple[TaskSpec, Params] | None:
        """The head is rescaled so that it predicts what it did, unless that is in other units."""
        ratio = before.target_scale / spec.target_scale
        layer = {name: array * ratio for name, array in heads["task"]["output"].items()}
        shift = (before.target_mean - spec.target_mean) / spec.target_scale
        offset = shift + np.sum(layer.get("bias", 0))
        can_reach_mean = abs(offset) <= np.abs(layer["kernel"]).sum() + _LEARNABLE_MEAN
        suits_spread = _MIN_NORM < np.linalg.norm(layer["kernel"]) < _MAX_NORM
        if not (can_reach_mean and suits_spread):
            return None
        rescaled = heads | {"task": heads["task"] | {"output": layer}}
        return spec.replace(target_mean=before.target_mean), rescaled

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[str]]) -> str:
        return f"mean {spec.target_mean:,.6g}, standard deviation {spec.target_scale:,.6g}"

    @classmethod
    def brief(cls, prediction: Estimate) -> Prediction:
        return {**super().brief(prediction), **prediction.get("scores", {})}

    def gold(self, example: Example[str]) -> float:
        if self.outputs > 1:
            raise InputError(
                f"The model gives {self.outputs} numbers for a text, and a label is one number."
                " Use `predict` to get them all."
            )
        return _number(example)

    def targets(self, example: Example[str]) -> np.ndarray:
        standardised = (self.gold(example) - self.spec.target_mean) / self.spec.target_scale
        return np.array([standardised], np.float32)

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return Score.of((scores[..., 0] - batch["targets"]) ** 2, batch["groups"] > 0)

    def decode(self, example: Example[str], outputs: Outputs, decoder: Params) -> Estimate:
        ((_, scores),) = outputs
        values = scores[0].astype(np.float64) * self.spec.target_scale + self.spec.target_mean
        if self.outputs == 1:
            return {**texts_of(example), "value": values.item()}
        by_name = dict(zip(self.spec.labels, values.tolist(), strict=True))
        return {**texts_of(example), "scores": by_name}

    def score(self, predictions: Sequence[Estimate], gold: Sequence[float]) -> Scores:
        return Scores(regression_scores([prediction["value"] for prediction in predictions], gold))


def _number(example: Example[str]) -> float:
    """A comma is a decimal point, unless it could as well separate thousands."""
    label, where = example.label, example.where
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        raise InputError(
            f"{where}: is the label '{label}' {label.replace(',', '')}, or"
            f" {label.replace(',', '.')}? Write the labels with no mark between thousands, and"
            " with a point before any decimals."
        )
    try:
        value = float(label.replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < _MAX_TARGET:
        raise InputError(
            f"{where}: the label {label!r:.60} is not a number, such as 3.5 or 250000, below"
            f" {_MAX_TARGET:g}."
        )
    return value
