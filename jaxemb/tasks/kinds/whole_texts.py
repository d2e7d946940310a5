"""What the kinds of task with one answer for a whole text or pair have in common."""

import abc
from typing import NotRequired, TypedDict

import numpy as np

from jaxemb.batching.truncation import truncate_pair
from jaxemb.tasks.data.examples import Example, Label, as_string
from jaxemb.tasks.items import Item
from jaxemb.tasks.kinds.kind import Gold, Kind, Predicted, Tokenized


class Texts(TypedDict):
    text: str
    text_pair: NotRequired[str]


def texts_of(example: Example) -> Texts:
    texts = Texts(text=as_string(example.text))
    if example.others:
        texts["text_pair"] = as_string(example.others[0])
    return texts


class WholeTexts(Kind[Label, Gold, Predicted]):
    """The text is joined with each of the others in turn, and each is scored at one position."""

    is_summary = True

    @abc.abstractmethod
    def targets(self, example: Example[Label]) -> np.ndarray:
        """One row for each position that is scored."""

    def items(self, example: Example[Label], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template, first = self.template, tokens[example.text].ids
        room = template.room(self.spec.length, bool(example.others))
        segments, lost = [], 0
        if not example.others:
            segments.append(template.segment(first[:room]))
            lost = max(len(first) - room, 0)
        for other in example.others:
            second = tokens[other].ids
            kept = truncate_pair(first, second, room, favour_first=True)
            segments.append(template.segment(*kept))
            lost += max(len(first) + len(second) - room, 0)
        self.truncated.update(examples=int(lost > 0), tokens=lost)

        bounds = np.cumsum([0, *(len(segment.tokens) for segment in segments)])
        is_read_at_end = template.causal or template.summary_last
        positions = bounds[1:] - 1 if is_read_at_end else bounds[:-1]
        return [Item(segments, positions, self.targets(example) if with_targets else None)]
