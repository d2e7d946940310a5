"""Multiple choice: which of several texts goes best with another, as in SWAG."""

import re
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from jaxemb.checkpoint.task_spec import HubClass
from jaxemb.errors import InputError
from jaxemb.formats.records import Record
from jaxemb.models.architecture import Params
from jaxemb.tasks.data.columns import Columns, UsualColumns
from jaxemb.tasks.data.example_reader import ExampleReader, optional_field
from jaxemb.tasks.data.examples import Example, Passage
from jaxemb.tasks.data.labels import without_zero_fraction
from jaxemb.tasks.items import HeadScores, Outputs, TaskBatch
from jaxemb.tasks.kinds.kind import WholeTexts, choice_loss, softmax
from jaxemb.tasks.metrics.scores import Scores
from jaxemb.text.words import as_string
from jaxemb.training.loss import Score

_CHOICE = re.compile(r"(ending|choice|option)[ _]?(\d{1,9})", re.IGNORECASE)


class ChoiceReader(ExampleReader):
    usual_columns = UsualColumns(
        texts=("sent1", "text", "context", "question", "sentence"), labels=("label", "answer")
    )
    pairs = False  # The choices have fields of their own.

    def as_record(self, given: object, where: str) -> Record:
        if isinstance(given, tuple | list) and len(given) == 2:
            return Record(where, {"text": given[0], "choices": given[1]})
        return super().as_record(given, where)

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        written = _choices(record, by_number=not self.spec.legacy_labels)
        choices = (self.passage(choice, record.where) for choice in written)
        return (*super().texts(record, columns), *choices)


def _choices(record: Record, by_number: bool) -> list[object]:
    choices = optional_field(record, "choices")
    if not isinstance(choices, list | tuple):
        opening = optional_field(record, "sent2")  # SWAG's endings continue this.
        matches = {name: _CHOICE.fullmatch(name.strip()) for name in record.fields}
        numbers = {name: int(match[2]) for name, match in matches.items() if match}
        columns = sorted(numbers, key=numbers.__getitem__) if by_number else numbers
        cells = (record.fields[name] for name in columns)
        choices = [f"{opening} {cell}" if opening else cell for cell in cells]
    if len(choices) < 2:
        raise InputError(
            f"{record.where}: expected a list of 'choices', or columns such as choice0 and choice1."
        )
    return list(choices)


class Choice(TypedDict):
    text: str
    choice: str
    label: int
    score: float
    scores: list[float]


class MultipleChoice(WholeTexts[str, int, Choice]):
    Reader = ChoiceReader
    hub_class = HubClass("MultipleChoice")
    metrics = ("accuracy",)

    def gold(self, example: Example[str]) -> int:
        label = without_zero_fraction(example.label)
        if not label.isdecimal() or int(label) >= len(example.others):
            raise InputError(
                f"{example.where}: the label {example.label!r:.60} is not the number of a choice,"
                f" from 0 to {len(example.others) - 1}."
            )
        return int(label)

    def targets(self, example: Example[str]) -> np.ndarray:
        return np.eye(len(example.others), dtype=np.float32)[:, [self.gold(example)]]

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example: Example[str], outputs: Outputs, decoder: Params) -> Choice:
        ((_, scores),) = outputs
        probabilities = softmax(scores[:, 0])
        best = int(probabilities.argmax())
        return Choice(
            text=as_string(example.text),
            choice=as_string(example.others[best]),
            label=best,
            score=probabilities.max().item(),
            scores=probabilities.tolist(),
        )

    def score(self, predictions: Sequence[Choice], gold: Sequence[int]) -> Scores:
        predicted = [prediction["label"] for prediction in predictions]
        return Scores({"accuracy": float(np.mean(np.equal(predicted, gold)))})
