"""Extractive question answering, as in SQuAD."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, cast

import numpy as np

from jaxemb.batching.windows import Window, make_windows
from jaxemb.checkpoint.task_spec import HubClass, TaskSpec
from jaxemb.models.architecture import Params
from jaxemb.tasks.data.answer_reader import Answer, AnswerReader, Answers, FirstOfSeveral
from jaxemb.tasks.data.examples import Example
from jaxemb.tasks.items import HeadScores, Item, Outputs, TaskBatch, Tokenized
from jaxemb.tasks.kinds.kind import Kind, Prediction, choice_loss, softmax
from jaxemb.tasks.metrics.scores import Scores, answer_scores
from jaxemb.tasks.task_config import TaskConfig
from jaxemb.text.alignment import Tokens
from jaxemb.text.words import as_string
from jaxemb.training.loss import Score

_MAX_QUESTION_TOKENS = 64
_USUAL_ANSWER_TOKENS = 30  # An answer may have so many, however short those in training were.
_CANDIDATES, _SHOWN = 20, 5


class AnswerConfig(TaskConfig):
    no_answer: bool = False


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
    """The characters of each of the context's tokens in the window."""
    own: slice
    """The tokens at which an answer may start: no other window gives them more context."""
    overlap: int
    """How many of its tokens the window before this one also has."""


class QuestionAnswering(Kind[Answers, References, Reply]):
    """An item's first position stands for no answer, and the rest are the context's tokens."""

    Config, Reader = AnswerConfig, AnswerReader
    hub_class = HubClass("QuestionAnswering")
    metrics = ("f1", "exact_match")
    outputs = 2  # One score is for the start of an answer, and one for its end.

    @classmethod
    def for_training(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> TaskSpec:
        spec = cls.for_scoring(spec, examples)
        if spec.legacy_labels:
            return spec
        lengths = (len(example.label[0].text) for example in examples if example.label)
        return spec.replace(longest_answer=max(lengths, default=None))

    @classmethod
    def for_scoring(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> TaskSpec:
        return spec.replace(no_answer=spec.no_answer or not all(e.label for e in examples))

    @classmethod
    def for_preset(cls, spec: TaskSpec, preset: TaskConfig) -> TaskSpec:
        return spec.replace(no_answer=spec.no_answer or cast(AnswerConfig, preset).no_answer)

    @classmethod
    def describe(cls, spec: TaskSpec, examples: Sequence[Example[Answers]]) -> str:
        unanswered = sum(not example.label for example in examples)
        remarks = [f"{unanswered:,} with no answer"] if spec.no_answer else []
        guessed = sum(isinstance(e.label[0], FirstOfSeveral) for e in examples if e.label)
        if guessed:
            remarks.append(f"{guessed:,} with no answer_start are the first of several occurrences")
        return "; ".join(remarks)

    @classmethod
    def brief(cls, prediction: Reply) -> Prediction:
        return {key: dict(prediction)[key] for key in ("question", "answer", "score")}

    def gold(self, example: Example[Answers]) -> References:
        return References([answer.text for answer in example.label], as_string(example.others[0]))

    def items(self, example: Example[Answers], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template = self.template
        whole_question, context = tokens[example.text].ids, tokens[example.others[0]]
        room = template.room(self.spec.length, is_pair=True)
        question = whole_question[: min(_MAX_QUESTION_TOKENS, room // 2)]
        lost = len(whole_question) - len(question)
        if not len(question):  # The position for no answer must not be one of the context's.
            question = np.array([template.mark])
        windows = make_windows(len(context.ids), room - len(question), context.word_ranges[:, 0])
        first = last = -1
        if with_targets and example.label:
            first, last = _first_and_last_token(example.label[0], context)
            beyond = 0 if self.spec.legacy_labels else _tokens_beyond_windows(first, last, windows)
            last -= beyond
            lost += beyond
        self.truncated.update(examples=int(lost > 0), tokens=lost)

        items, previous_stop = [], 0
        context_start = len(template.before) + len(question) + len(template.between)
        for seen, kept in windows:
            ids = context.ids[seen]
            segment = template.segment(question, ids)
            no_answer = len(segment.tokens) - 1 if template.summary_last else 0
            positions = np.append(no_answer, context_start + np.arange(len(ids)))
            is_here = seen.start <= first <= last < seen.stop
            right = [1 + first - seen.start, 1 + last - seen.start] if is_here else [0, 0]
            targets = (np.arange(len(positions))[:, None] == right).astype(np.float32)
            own = slice(kept.start - seen.start, kept.stop - seen.start)
            window = _Window(context.spans[seen], own, overlap=previous_stop - seen.start)
            previous_stop = seen.stop
            items.append(Item([segment], positions, targets if with_targets else None, window))
        return items

    def loss(self, scores: HeadScores, batch: TaskBatch, decoder: Params) -> Score:
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example: Example[Answers], outputs: Outputs, decoder: Params) -> Reply:
        context = as_string(example.others[0])
        found: dict[tuple[int, int], float] = {}
        for item, scores in outputs:
            found |= self._candidates(cast(_Window, item.notes), *scores[1:].T)
        if self.spec.no_answer or not found:
            found[0, 0] = float(min(scores[0].sum() for _, scores in outputs))
        ranked = sorted(found, key=found.__getitem__, reverse=True)[:_CANDIDATES]
        probabilities = softmax(np.array([found[span] for span in ranked])).tolist()
        answers: list[Candidate] = []
        for (start, end), score in zip(ranked[:_SHOWN], probabilities, strict=False):
            text = context[start:end].lstrip()  # A piece may begin with its space.
            answers.append({"answer": text, "start": end - len(text), "end": end, "score": score})
        return {"question": as_string(example.text), **answers[0], "answers": answers}

    def _candidates(
        self, window: _Window, starts: np.ndarray, ends: np.ndarray
    ) -> dict[tuple[int, int], float]:
        """A window's best answers, as spans of characters with their scores."""
        spans, own, overlap = window
        longest = self.spec.longest_answer
        firsts = own.start + np.argsort(-starts[own])[:_CANDIDATES]
        if longest:
            firsts = np.append(firsts, np.argsort(-starts[: own.start])[:_CANDIDATES])
        lasts = np.argsort(-ends)[:_CANDIDATES]

        tokens = lasts - firsts[:, None] + 1
        # The outer tokens are not counted, since they may reach past the answer itself.
        characters = spans[lasts, 0] - spans[firsts, 1, None]
        fits = (tokens <= _USUAL_ANSWER_TOKENS) | (characters < longest if longest else False)
        # An answer that starts in an earlier window's share is that window's, if it ends there.
        is_ours = (firsts[:, None] >= own.start) | (lasts >= overlap)

        found = {}
        for row, column in np.argwhere((tokens > 0) & fits & is_ours):
            first, last = firsts[row], lasts[column]
            found[int(spans[first, 0]), int(spans[last, 1])] = float(starts[first] + ends[last])
        return found

    def score(self, predictions: Sequence[Reply], gold: Sequence[References]) -> Scores:
        predicted = [prediction["answer"] for prediction in predictions]
        return Scores(answer_scores(predicted, *zip(*gold, strict=True)))


def _first_and_last_token(answer: Answer, context: Tokens) -> tuple[int, int]:
    first = np.searchsorted(context.spans[:, 1], answer.start, side="right")
    last = np.searchsorted(context.spans[:, 0], answer.start + len(answer.text)) - 1
    return int(first), int(last)


def _tokens_beyond_windows(first: int, last: int, windows: Sequence[Window]) -> int:
    """How many of an answer's tokens lie past the last window that holds its start."""
    stop = max(seen.stop for seen, _ in windows if seen.start <= first)
    return max(last + 1 - stop, 0)
