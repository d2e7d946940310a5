"""Tasks with one answer for a whole text or pair: a class, a number, or a choice."""

import abc
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.errors import InputError
from jaxemb.models.base import Params
from jaxemb.tasks.examples import Example, as_string
from jaxemb.tasks.items import Item
from jaxemb.tasks.kinds.base import Cut, Kind, Outputs, Prediction, choice_loss, softmax
from jaxemb.tasks.labels import find_labels
from jaxemb.tasks.scores import Scores, classification_scores, regression_scores
from jaxemb.training.loss import Score, classify


class _WholeTexts(Kind):
    is_summary = True

    @abc.abstractmethod
    def targets(self, example: Example) -> np.ndarray: ...

    def items(self, example: Example, cut: Cut, with_targets: bool) -> list[Item]:
        template, first = self.template, cut[example.text].ids
        room = template.room(self.spec.length, bool(example.others))
        layouts, lost = [], 0
        for segment, other in enumerate(example.others or [None]):
            second = first[:0] if other is None else cut[other].ids
            # The longer text loses first.
            kept = min(len(second), max(room // 2, room - len(first)))
            lost += max(len(first) + len(second) - room, 0)
            layout = template.join(first[: room - kept], None if other is None else second[:kept])
            layout[1] = segment
            layouts.append(layout)
        self.cut_short.update(examples=int(lost > 0), tokens=lost)
        edges = np.cumsum([0, *(layout.shape[1] for layout in layouts)])
        places = edges[1:] - 1 if template.reads_last else edges[:-1]
        return [Item(np.hstack(layouts), places, self.targets(example) if with_targets else None)]


def _texts(example: Example) -> Prediction:
    return dict(zip(("text", "text_pair"), map(as_string, (example.text, *example.others))))  # noqa: B905


class Classification(_WholeTexts):
    metrics = ("accuracy", "f1", "macro_f1", "matthews")

    @classmethod
    def complete(cls, spec: TaskSpec, examples: Sequence[Example]) -> TaskSpec:
        labels = spec.labels or find_labels(example.label for example in examples)
        if len(labels) < 2:
            raise InputError(
                f"Every example has the label '{labels[0]}'. There must be two or more."
            )
        return spec.replace(labels=labels)

    def gold(self, example: Example) -> int:
        return self.labels.number(example.label, example.where)

    def targets(self, example: Example) -> np.ndarray:
        return np.array([self.gold(example)], np.int32)

    def loss(self, scores: Array, batch: Any, heads: Params) -> Score:
        return classify(scores, batch["targets"], batch["groups"] > 0)[0]

    def decode(self, example: Example, outputs: Outputs, heads: Params) -> Prediction:
        chances = dict(zip(self.spec.labels, softmax(outputs[0][1][0]).tolist(), strict=True))
        label = max(chances, key=chances.__getitem__)
        return {**_texts(example), "label": label, "score": chances[label], "scores": chances}

    def score(self, predictions: Sequence[Prediction], gold: Sequence[int]) -> Scores:
        labels = self.spec.labels
        scores = classification_scores([p["label"] for p in predictions], [labels[n] for n in gold])
        # Between two labels, GLUE's F1 is that of the second.
        second = scores["classes"].get(labels[1], {"f1": 0.0})["f1"]
        f1 = second if len(labels) == 2 else scores["macro_f1"]
        return {"accuracy": scores["accuracy"], "f1": f1, **scores}


class Regression(_WholeTexts):
    metrics = ("spearman", "pearson")

    def gold(self, example: Example) -> float:
        # A comma is a decimal point, unless it could as well part thousands.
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

    def targets(self, example: Example) -> np.ndarray:
        return np.array([self.gold(example)], np.float32)

    def loss(self, scores: Array, batch: Any, heads: Params) -> Score:
        return Score.of((scores[..., 0] - batch["targets"]) ** 2, batch["groups"] > 0)

    def decode(self, example: Example, outputs: Outputs, heads: Params) -> Prediction:
        return {**_texts(example), "value": outputs[0][1].item()}

    def score(self, predictions: Sequence[Prediction], gold: Sequence[float]) -> Scores:
        return regression_scores([prediction["value"] for prediction in predictions], gold)


class MultipleChoice(_WholeTexts):
    metrics = ("accuracy",)

    def gold(self, example: Example) -> int:
        if not example.label.isdecimal() or int(example.label) >= len(example.others):
            raise InputError(
                f"{example.where}: the label {example.label!r:.60} is not the number of a choice,"
                f" from 0 to {len(example.others) - 1}."
            )
        return int(example.label)

    def targets(self, example: Example) -> np.ndarray:
        return np.eye(len(example.others), dtype=np.float32)[:, [self.gold(example)]]

    def loss(self, scores: Array, batch: Any, heads: Params) -> Score:
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example: Example, outputs: Outputs, heads: Params) -> Prediction:
        chances = softmax(outputs[0][1][:, 0])
        best = int(chances.argmax())
        texts = {"text": as_string(example.text), "choice": as_string(example.others[best])}
        return {**texts, "label": best, "score": chances.max().item(), "scores": chances.tolist()}

    def score(self, predictions: Sequence[Prediction], gold: Sequence[int]) -> Scores:
        return {"accuracy": float(np.mean(np.equal([p["label"] for p in predictions], gold)))}
