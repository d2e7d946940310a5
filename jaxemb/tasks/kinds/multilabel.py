"""Any number of labels for a text or a pair, each decided on its own."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import optax

from jaxemb.checkpoint.task_spec import HubClass, TaskSpec, Value
from jaxemb.errors import InputError
from jaxemb.models.architecture import Params
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.data.labels import find_labels
from jaxemb.tasks.data.multilabel_reader import LabelListReader, MultilabelConfig, Names
from jaxemb.tasks.items import HeadScores, Outputs, TaskBatch
from jaxemb.tasks.kinds.kind import Prediction, Texts, WholeTexts, texts_of
from jaxemb.tasks.metrics.scores import Scores, micro_scores
from jaxemb.training.loss import Score


class Selection(Texts):
    labels: list[str]
    """Those whose probability reaches the threshold."""
    scores: dict[str, float]


class Multilabel(WholeTexts[Names, set[str], Selection]):
    Config, Reader = MultilabelConfig, LabelListReader
    hub_class = HubClass("SequenceClassification", "multi_label_classification")
    metrics = ("f1", "macro_f1", "accuracy")
    config: MultilabelConfig

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Names]]) -> TaskSpec:
        if len({frozenset(example.label) for example in examples}) < 2:
            raise InputError("Every example has the same labels. Each must list those that apply.")
        uses = ((name, example.where) for example in examples for name in example.label)
        return spec.replace(labels=spec.labels or find_labels(uses, spec.legacy_labels))

    @classmethod
    def brief(cls, prediction: Selection) -> Prediction:
        return {**super().brief(prediction), "labels": ", ".join(prediction["labels"])}

    @classmethod
    def with_values(cls, prediction: Selection, values: Mapping[str, Value]) -> Prediction:
        scores = {values[label]: score for label, score in prediction["scores"].items()}
        return {**prediction, "labels": [values[x] for x in prediction["labels"]], "scores": scores}

    def adapt_to_labels(self, gold: Sequence[set[str]]) -> None:
        """Biases start at the log odds. From 0, a short run learns only that labels are rare."""
        counts = _counts(gold)
        # Balanced, the examples that have a label weigh as much as those that do not.
        self.class_weights = self.config.weights(counts, lambda n: (len(gold) - n) / n or 1)
        positives = np.array([counts[name] for name in self.spec.labels])
        # Half an example on each side keeps the odds finite.
        odds = (positives + 0.5) / (len(gold) - positives + 0.5)
        log_odds = np.log(odds if self.class_weights is None else odds * self.class_weights)
        # A label with nearly even odds gains nothing from them, and a weak model learns it later.
        self.initial_bias = np.where(np.abs(log_odds) > 1, log_odds, 0)

    def gold(self, example: Example[Names]) -> set[str]:
        return {self.spec.labels[self.labels.number(name, example.where)] for name in example.label}

    def targets(self, example: Example[Names]) -> np.ndarray:
        gold = self.gold(example)
        return np.array([[name in gold for name in self.spec.labels]], np.float32)

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        losses = optax.sigmoid_binary_cross_entropy(scores, batch["targets"])
        if self.class_weights is not None:  # They apply to positives only, as torch's `pos_weight`.
            losses *= 1 + (self.class_weights - 1) * batch["targets"]
        return Score.of(losses.mean(axis=-1), batch["groups"] > 0)

    def decode(self, example: Example[Names], outputs: Outputs, decoder: Params) -> Selection:
        ((_, scores),) = outputs
        sigmoids = np.exp(-np.logaddexp(0, -scores[0], dtype=np.float64))
        by_label = dict(zip(self.spec.labels, sigmoids.tolist(), strict=True))
        chosen = [name for name, score in by_label.items() if score >= self.config.threshold]
        return {**texts_of(example), "labels": chosen, "scores": by_label}

    def score(self, predictions: Sequence[Selection], gold: Sequence[set[str]]) -> Scores:
        """`f1` pools the counts of all labels. For `accuracy`, a whole set must be right."""
        predicted = [set(prediction["labels"]) for prediction in predictions]
        pairs = list(zip(predicted, gold, strict=True))
        right = [found & wanted for found, wanted in pairs]
        overall, classes = micro_scores(_counts(right), _counts(predicted), _counts(gold))
        overall["macro_f1"] = sum(row["f1"] for row in classes.values()) / len(self.spec.labels)
        overall["accuracy"] = sum(found == wanted for found, wanted in pairs) / len(pairs)
        return Scores(overall, classes)


def _counts(label_sets: Sequence[set[str]]) -> Counter[str]:
    return Counter(name for names in label_sets for name in names)
