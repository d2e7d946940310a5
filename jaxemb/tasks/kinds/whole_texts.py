"""What the kinds of task with one answer for a whole text or pair have in common."""

import abc
from typing import NotRequired, TypedDict

import numpy as np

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
    """The text is joined with each of the others in turn, and each is scored at one place."""

    is_summary = True

    @abc.abstractmethod
    def targets(self, example: Example[Label]) -> np.ndarray:
        """One row for each place that is scored."""

    def items(self, example: Example[Label], tokens: Tokenized, with_targets: bool) -> list[Item]:
        template, first = self.template, tokens[example.text].ids
        room = template.room(self.spec.length, bool(example.others))
        layouts, lost = [], 0
        for segment, other in enumerate(example.others or [None]):
            second = first[:0] if other is None else tokens[other].ids
            # The longer of the two texts is shortened first.
            kept = min(len(second), max(room // 2, room - len(first)))
            lost += max(len(first) + len(second) - room, 0)
            layout = template.join(first[: room - kept], None if other is None else second[:kept])
            layout[1] = segment
            layouts.append(layout)
        self.cut_short.update(examples=int(lost > 0), tokens=lost)
        edges = np.cumsum([0, *(layout.shape[1] for layout in layouts)])
        places = edges[1:] - 1 if template.reads_last else edges[:-1]
        return [Item(np.hstack(layouts), places, self.targets(example) if with_targets else None)]
