"""Extractive question answering, as in SQuAD."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxemb.checkpoint.task_spec import TaskSpec
from jaxemb.inference.windows import make_windows
from jaxemb.models.base import Params
from jaxemb.tasks.examples import Example, as_string
from jaxemb.tasks.items import Item
from jaxemb.tasks.kinds.base import Cut, Kind, Outputs, Prediction, choice_loss, softmax
from jaxemb.tasks.scores import Scores, answer_scores
from jaxemb.training.loss import Score

_LONGEST_QUESTION, _LONGEST_ANSWER = 64, 30  # tokens
_CANDIDATES, _SHOWN = 20, 5


class _Window(NamedTuple):
    spans: np.ndarray
    """Of the context's tokens in it."""
    own: slice
    """Those of them at which an answer may start: no other window gives them more context."""


class QuestionAnswering(Kind):
    """An item's first place stands for no answer, and the rest are the context's tokens."""

    metrics = ("f1", "exact_match")

    @classmethod
    def complete(cls, spec: TaskSpec, examples: Sequence[Example]) -> TaskSpec:
        return spec.replace(no_answer=spec.no_answer or not all(e.label for e in examples))

    def gold(self, example: Example) -> list[str]:
        return [answer.text for answer in example.label]

    def items(self, example: Example, cut: Cut, with_targets: bool) -> list[Item]:
        template, whole, context = self.template, cut[example.text].ids, cut[example.others[0]]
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
            places = np.array([0, *range(offset, offset + len(context.ids[seen]))])
            is_here = seen.start <= ends[0] <= ends[1] < seen.stop
            right = (ends - seen.start + 1) * is_here
            targets = (np.arange(len(places))[:, None] == right).astype(np.float32)
            window = _Window(
                context.spans[seen], slice(kept.start - seen.start, kept.stop - seen.start)
            )
            layout = template.join(question, context.ids[seen])
            items.append(Item(layout, places, targets if with_targets else None, window))
        return items

    def loss(self, scores: Array, batch: Any, heads: Params) -> Score:
        return choice_loss(scores, batch["targets"], batch["groups"])

    def decode(self, example: Example, outputs: Outputs, heads: Params) -> Prediction:
        context = as_string(example.others[0])
        found: dict[tuple[int, int], float] = {}
        for item, scores in outputs:
            (spans, own), (starts, ends) = item.notes, scores[1:].T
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
        answers = []
        for (start, end), chance in zip(ranked[:_SHOWN], chances, strict=False):
            text = context[start:end].lstrip()  # a piece may begin with its space
            answers.append({"answer": text, "start": end - len(text), "end": end, "score": chance})
        return {"question": as_string(example.text), **answers[0], "answers": answers}

    def score(self, predictions: Sequence[Prediction], gold: Sequence[list[str]]) -> Scores:
        return answer_scores([prediction["answer"] for prediction in predictions], gold)
