"""Extractive question answering, as in SQuAD."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypedDict, cast

import numpy as np

from jaxemb.checkpoint.task_spec import HubClass, TaskSpec
from jaxemb.errors import InputError
from jaxemb.formats.tables import Record
from jaxemb.inference.windows import make_windows
from jaxemb.models.base import Params
from jaxemb.tasks.columns import Columns, UsualColumns
from jaxemb.tasks.examples import Example, Passage, as_string
from jaxemb.tasks.items import Item, TaskBatch
from jaxemb.tasks.kinds.base import (
    HeadScores,
    Kind,
    Outputs,
    Prediction,
    Tokenized,
    choice_loss,
    softmax,
)
from jaxemb.tasks.reading import ExampleReader, optional_field
from jaxemb.tasks.scores import Scores, answer_scores
from jaxemb.tasks.task_config import TaskConfig
from jaxemb.training.loss import Score

_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30  # tokens
_CANDIDATES, _SHOWN = 20, 5


class Answer(NamedTuple):
    text: str
    start: int


Answers = tuple[Answer, ...]


class AnswerConfig(TaskConfig):
    no_answer: bool = False


class AnswerReader(ExampleReader):
    usual_columns = UsualColumns(labels=("answers", "answer"))
    pairs = True

    def texts(self, record: Record, columns: Columns) -> tuple[Passage, ...]:
        question, context = super().texts(record, columns)
        return question, as_string(context)

    def label(self, value: object, record: Record, texts: tuple[Passage, ...]) -> Answers:
        return _answers(value, as_string(texts[1]), record)


def _answers(value: object, context: str, record: Record) -> Answers:
    """From SQuAD's list of objects, its columns turned into lists, or bare strings."""
    try:
        if isinstance(value, dict):
            found = list(zip(value["text"], value["answer_start"], strict=True))
        else:
            start = optional_field(record, "answer_start")
            found = [
                (given["text"], given["answer_start"])
                if isinstance(given, dict)
                else (given, start)
                for given in (value if isinstance(value, list) else [value])
            ]
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{record.where}: an answer needs 'text' and 'answer_start'.") from None
    written = ((str(text).strip(), str(start)) for text, start in found if text is not None)
    return tuple(_located(text, start, context, record.where) for text, start in written if text)


def _located(text: str, start: str, context: str, where: str) -> Answer:
    """At the start given, or else at the first place where it is not inside a longer word."""
    if start.isdecimal() and context.startswith(text, int(start)):
        return Answer(text, int(start))
    if text not in context:
        raise InputError(f"{where}: the answer {text!r:.60} is not in the context.")
    whole = re.search(rf"(?<!\w){re.escape(text)}(?!\w)", context)
    return Answer(text, whole.start() if whole else context.find(text))


class Candidate(TypedDict):
    answer: str
    start: int
    end: int
    score: float


class Reply(Candidate):
    question: str
    answers: list[Candidate]
    """The best few, in order."""


class References(NamedTuple):
    answers: list[str]
    context: str


class _Window(NamedTuple):
    spans: np.ndarray
    """Of the context's tokens in it."""
    own: slice
    """Those of them at which an answer may start: no other window gives them more context."""


class QuestionAnswering(Kind[Answers, References, Reply]):
    """An item's first place stands for no answer, and the rest are the context's tokens."""

    Config, Reader = AnswerConfig, AnswerReader
    hub_class = HubClass("QuestionAnswering")
    metrics = ("f1", "exact_match")
    outputs = 2  # for the start of an answer, and for its end

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> TaskSpec:
        return spec.replace(no_answer=spec.no_answer or not all(e.label for e in examples))

    @classmethod
    def for_scoring(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> TaskSpec:
        return cls.for_training(spec, examples)

    @classmethod
    def for_preset(cls, spec: TaskSpec, preset: TaskConfig) -> TaskSpec:
        return spec.replace(no_answer=spec.no_answer or cast(AnswerConfig, preset).no_answer)

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> str:
        unanswered = sum(not example.label for example in examples)
        return f"{unanswered:,} with no answer" if spec.no_answer else ""

    @classmethod
    def brief(cls, prediction: Reply) -> Prediction:
        return {key: dict(prediction)[key] for key in ("question", "answer", "score")}

    def gold(self, example: Example[Answers]) -> References:
        return References([answer.text for answer in example.label], as_string(example.others[0]))

    def items(self, example: Example[Answers], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template, whole, context = (
            self.template,
            tokens[example.text].ids,
            tokens[example.others[0]],
        )
        room = template.room(self.spec.length, True)
        question = whole[: min(_LONGEST_QUESTION, room // 2)]
        lost = len(whole) - len(question)
        self.cut_short.update(examples=int(lost > 0), tokens=lost)
        if not len(question):  # the first place must not be the context's
            question = np.array([template.mark])
        offset = len(template.start) + len(question) + len(template.between)
        ends = np.array([-1, -1])
        if with_targets and example.label:
            text, start = example.label[0]
            ends[0] = np.searchsorted(context.spans[:, 1], start, side="right")
            ends[1] = np.searchsorted(context.spans[:, 0], start + len(text)) - 1
        items = []
        for seen, kept in make_windows(len(context.ids), room - len(question), context.words[:, 0]):
            layout = template.join(question, context.ids[seen])
            nowhere = layout.shape[1] - 1 if template.summary_last else 0
            places = np.array([nowhere, *range(offset, offset + len(context.ids[seen]))])
            is_here = seen.start <= ends[0] <= ends[1] < seen.stop
            right = (ends - seen.start + 1) * is_here
            targets = (np.arange(len(places))[:, None] == right).astype(np.float32)
            window = _Window(
                context.spans[seen], slice(kept.start - seen.start, kept.stop - seen.start)
            )
            items.append(Item(layout, places, targets if with_targets else None, window))
        return items

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example: Example[Answers], outputs: Outputs, decoder: Params) -> Reply:
        context = as_string(example.others[0])
        found: dict[tuple[int, int], float] = {}
        for item, scores in outputs:
            (spans, own), (starts, ends) = cast(_Window, item.notes), scores[1:].T
            firsts = own.start + np.argsort(-starts[own])[:_CANDIDATES]
            lasts = np.argsort(-ends)[:_CANDIDATES]
            sizes = lasts - firsts[:, None]
            for i, j in np.argwhere((sizes >= 0) & (sizes < _LONGEST_ANSWER)):
                span = int(spans[firsts[i], 0]), int(spans[lasts[j], 1])
                found[span] = float(starts[firsts[i]] + ends[lasts[j]])
        if self.spec.no_answer or not found:
            found[0, 0] = float(min(scores[0].sum() for _, scores in outputs))
        ranked = sorted(found, key=found.__getitem__, reverse=True)[:_CANDIDATES]
        chances = softmax(np.array([found[span] for span in ranked])).tolist()
        answers: list[Candidate] = []
        for (start, end), chance in zip(ranked[:_SHOWN], chances, strict=False):
            text = context[start:end].lstrip()  # a piece may begin with its space
            answers.append({"answer": text, "start": end - len(text), "end": end, "score": chance})
        return {"question": as_string(example.text), **answers[0], "answers": answers}

    def score(self, predictions: Sequence[Reply], gold: Sequence[References]) -> Scores:
        said = [prediction["answer"] for prediction in predictions]
        return Scores(answer_scores(said, *zip(*gold, strict=True)))
