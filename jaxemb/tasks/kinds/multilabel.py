"""Any number of labels for a text or a pair, each decided on its own."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import optax
from pydantic import Field

from jaxemb.checkpoint.task_spec import HubClass, TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.records import RecordOptions
from jaxemb.formats.tables import Record
from jaxemb.models.base import Params
from jaxemb.tasks.columns import UsualColumns
from jaxemb.tasks.examples import Example, Passage
from jaxemb.tasks.items import TaskBatch
from jaxemb.tasks.kinds.base import HeadScores, Outputs, Prediction
from jaxemb.tasks.kinds.texts import Texts, WholeTexts, texts_of
from jaxemb.tasks.labels import find_labels
from jaxemb.tasks.reading import ExampleReader, one_label
from jaxemb.tasks.scores import Scores, by_class, f_score
from jaxemb.tasks.task_config import LabelledConfig
from jaxemb.training.loss import Score

Names = tuple[str, ...]
_USUAL_SEPARATORS = (",", ";", "|")
_FLAGS = {"0": False, "1": True, "false": False, "true": True}


class MultilabelConfig(LabelledConfig):
    threshold: float = Field(default=0.5, gt=0, lt=1)
    separator: str | None = Field(default=None, min_length=1)
    """Between the labels in one cell. By default, a comma, a semicolon or a bar."""


class LabelListReader(ExampleReader):
    """A row has a list of labels, or else a column of 0 or 1 for each of the model's labels."""

    usual_columns = UsualColumns(labels=("labels", "label", "tags", "categories"))

    def __init__(self, spec: TaskSpec, options: RecordOptions, labelled: bool):
        super().__init__(spec, options, labelled)
        separator = MultilabelConfig.stored_in(spec).separator
        self._separators = (separator,) if separator else _USUAL_SEPARATORS
        self._separators_seen: set[str] = set()

    def records(self, source: str) -> tuple[Iterator[Record], RecordOptions]:
        records, options = super().records(source)
        return records if options.label_column else map(self._with_flags_listed, records), options

    def _with_flags_listed(self, record: Record) -> Record:
        names, (where, fields, _) = self.spec.labels, record
        if not names or not fields.keys() >= set(names):
            return record
        others = {key: value for key, value in fields.items() if key not in names}
        if self.labelled:
            others["labels"] = [name for name in names if _flag(fields[name], name, where)]
        return Record(where, others)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Names:
        listed = value if isinstance(value, list) else self._split(value, record.where)
        names = tuple(one_label(name, record.where) for name in listed)
        if len(set(names)) < len(names):
            raise InputError(
                f"{record.where}: {value!r:.60} repeats a label. List the labels that apply, or"
                " give each label a column of 0 or 1 and name those columns as task.labels."
            )
        return names

    def _split(self, value: object, where: str) -> Sequence[object]:
        cell = "" if value is None else str(value).strip()
        if cell.startswith("[") and cell.endswith("]"):  # as pandas writes a list into a CSV file
            try:  # NumPy puts no commas between the strings, and Python would join them
                return list(ast.literal_eval(re.sub(r"'\s+'", "', '", cell)))
            except (ValueError, SyntaxError, TypeError):
                raise InputError(f"{where}: {cell!r:.60} is not a list of labels.") from None
        self._separators_seen |= {mark for mark in self._separators if mark in cell}
        if len(self._separators_seen) > 1:
            marks = " or ".join(map(repr, sorted(self._separators_seen)))
            raise InputError(f"{where}: is it {marks} that separates labels? Set task.separator.")
        parts = cell.split(min(self._separators_seen)) if self._separators_seen else [cell]
        return [part for part in parts if part.strip()]


def _flag(value: object, name: str, where: str) -> bool:
    if (flag := _FLAGS.get(one_label(value, where).lower())) is None:
        raise InputError(f"{where}: the column '{name}' must hold 0 or 1, not {value!r:.60}.")
    return flag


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
        written = (name for example in examples for name in example.label)
        return spec.replace(labels=spec.labels or find_labels(written))

    @classmethod
    def brief(cls, prediction: Selection) -> Prediction:
        return {**super().brief(prediction), "labels": ", ".join(prediction["labels"])}

    def gold(self, example: Example[Names]) -> set[str]:
        return {self.spec.labels[self.labels.number(name, example.where)] for name in example.label}

    def targets(self, example: Example[Names]) -> np.ndarray:
        gold = self.gold(example)
        return np.array([[name in gold for name in self.spec.labels]], np.float32)

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        losses = optax.sigmoid_binary_cross_entropy(scores, batch["targets"])
        return Score.of(losses.mean(axis=-1), batch["groups"] > 0)

    def decode(self, example: Example[Names], outputs: Outputs, decoder: Params) -> Selection:
        ((_, scores),) = outputs
        sigmoids = np.exp(-np.logaddexp(0, -scores[0], dtype=np.float64))
        chances = dict(zip(self.spec.labels, sigmoids.tolist(), strict=True))
        chosen = [name for name, chance in chances.items() if chance >= self.config.threshold]
        return {**texts_of(example), "labels": chosen, "scores": chances}

    def score(self, predictions: Sequence[Selection], gold: Sequence[set[str]]) -> Scores:
        """`f1` pools the counts of all labels. For `accuracy`, a whole set must be right."""
        said = [set(prediction["labels"]) for prediction in predictions]
        pairs = list(zip(said, gold, strict=True))
        right = [found & wanted for found, wanted in pairs]
        counts = [Counter(name for names in sets for name in names) for sets in (right, said, gold)]
        classes = by_class(*counts)
        overall = f_score(*(count.total() for count in counts))
        overall["macro_f1"] = sum(row["f1"] for row in classes.values()) / len(self.spec.labels)
        overall["accuracy"] = sum(found == wanted for found, wanted in pairs) / len(pairs)
        return Scores(overall, classes)
