"""One label for a text or a pair."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from jaxemb.checkpoint.task_spec import HubClass, TaskSpec, Value
from jaxemb.errors import InputError
from jaxemb.models.architecture import Params
from jaxemb.tasks.data.columns import UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.data.labels import find_labels
from jaxemb.tasks.items import HeadScores, Outputs, TaskBatch
from jaxemb.tasks.kinds.kind import Prediction, Texts, WholeTexts, class_loss, softmax, texts_of
from jaxemb.tasks.metrics.scores import Scores, classification_scores, confusion_matrix
from jaxemb.tasks.task_config import WeightedConfig
from jaxemb.training.loss import Score


class ClassReader(ExampleReader):
    usual_columns = UsualColumns(
        labels=("gold_label", "label", "labels", "quality", "is_duplicate", "class")
    )


class Classified(Texts):
    label: str
    """The likeliest one."""
    score: float
    scores: dict[str, float]


class Classification(WholeTexts[str, int, Classified]):
    Config, Reader = WeightedConfig, ClassReader
    hub_class = HubClass("SequenceClassification", "single_label_classification")
    metrics = ("accuracy", "f1", "macro_f1", "matthews")
    config: WeightedConfig

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[str]]) -> TaskSpec:
        uses = ((example.label, example.where) for example in examples)
        labels = spec.labels or find_labels(uses, spec.legacy_labels)
        if len(labels) < 2:
            raise InputError(
                f"Every example has the label '{labels[0]}'. There must be two or more."
            )
        return spec.replace(labels=labels)

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[str]]) -> str:
        listed = super().describe(spec, examples)
        return f"{listed}; F1 is for {spec.labels[1]}" if len(spec.labels) == 2 else listed

    @classmethod
    def with_values(cls, prediction: Classified, values: Mapping[str, Value]) -> Prediction:
        scores = {values[label]: score for label, score in prediction["scores"].items()}
        return {**prediction, "label": values[prediction["label"]], "scores": scores}

    def adapt_to_labels(self, gold: Sequence[int]) -> None:
        counts = Counter(self.spec.labels[number] for number in gold)
        self.class_weights = self.config.softmax_weights(counts)

    def gold(self, example: Example[str]) -> int:
        return self.labels.number(example.label, example.where)

    def targets(self, example: Example[str]) -> np.ndarray:
        return np.array([self.gold(example)], np.int32)

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return class_loss(scores, batch, self.class_weights)

    def decode(self, example: Example[str], outputs: Outputs, decoder: Params) -> Classified:
        ((_, scores),) = outputs
        by_label = dict(zip(self.spec.labels, softmax(scores[0]).tolist(), strict=True))
        label = max(by_label, key=by_label.__getitem__)
        return {**texts_of(example), "label": label, "score": by_label[label], "scores": by_label}

    def score(self, predictions: Sequence[Classified], gold: Sequence[int]) -> Scores:
        labels = self.spec.labels
        predicted = [prediction["label"] for prediction in predictions]
        truths = [labels[number] for number in gold]
        overall, classes, *_ = classification_scores(predicted, truths)
        # Between two labels, GLUE's F1 is that of the second.
        second_f1 = (classes or {}).get(labels[1], {"f1": 0.0})["f1"]
        f1 = second_f1 if len(labels) == 2 else overall["macro_f1"]
        overall = {"accuracy": overall["accuracy"], "f1": f1, **overall}
        return Scores(overall, classes, confusion=confusion_matrix(predicted, truths, labels))
