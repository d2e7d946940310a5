"""A number for a text or a pair."""

import math
import re
from collections.abc import Sequence
from typing import NotRequired

import numpy as np

from jaxemb.checkpoint.task_spec import HubClass
from jaxemb.errors import InputError
from jaxemb.models.base import Params
from jaxemb.tasks.columns import UsualColumns
from jaxemb.tasks.examples import Example
from jaxemb.tasks.items import TaskBatch
from jaxemb.tasks.kinds.base import HeadScores, Outputs, Prediction
from jaxemb.tasks.kinds.texts import Texts, WholeTexts, texts_of
from jaxemb.tasks.reading import ExampleReader
from jaxemb.tasks.scores import Scores, regression_scores
from jaxemb.training.loss import Score


class NumberReader(ExampleReader):
    usual_columns = UsualColumns(labels=("label", "score", "value", "target"))


class Estimate(Texts):
    value: NotRequired[float]
    scores: NotRequired[dict[str, float]]
    """In place of `value`, from a published head that gives several numbers."""


class Regression(WholeTexts[str, float, Estimate]):
    Reader = NumberReader
    hub_class = HubClass("SequenceClassification", "regression")
    metrics = ("spearman", "pearson")

    @classmethod
    def brief(cls, prediction: Estimate) -> Prediction:
        return {**super().brief(prediction), **prediction.get("scores", {})}

    def gold(self, example: Example[str]) -> float:
        if self.outputs > 1:
            raise InputError(
                f"The model gives {self.outputs} numbers for a text, and a label is one number."
                " Use `predict` to get them all."
            )
        # A comma is a decimal point, unless it could as well separate thousands.
        is_unclear = re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", example.label)
        try:
            value = math.nan if is_unclear else float(example.label.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InputError(
                f"{example.where}: the label {example.label!r:.60} is not a number, such as 3.5."
            )
        return value

    def targets(self, example: Example[str]) -> np.ndarray:
        return np.array([self.gold(example)], np.float32)

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return Score.of((scores[..., 0] - batch["targets"]) ** 2, batch["groups"] > 0)

    def decode(self, example: Example[str], outputs: Outputs, decoder: Params) -> Estimate:
        ((_, scores),) = outputs
        if self.outputs == 1:
            return {**texts_of(example), "value": scores.item()}
        values = dict(zip(self.spec.labels, scores[0].tolist(), strict=True))
        return {**texts_of(example), "scores": values}

    def score(self, predictions: Sequence[Estimate], gold: Sequence[float]) -> Scores:
        return Scores(regression_scores([prediction["value"] for prediction in predictions], gold))
