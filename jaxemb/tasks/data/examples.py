"""One example of a task, whatever its kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Passage = str | tuple[str, ...]
"""A string, or its words."""
Label = TypeVar("Label")


@dataclass(frozen=True, slots=True)
class Example(Generic[Label]):
    where: str
    """The file and the line, for messages."""
    text: Passage
    others: tuple[Passage, ...] = ()
    """The second text of a pair, a question's context, or the choices."""
    label: Label = None  # type: ignore[assignment]
    """As its kind reads it, in a form that JSON can hold. None when predicting."""
    predicate: int | None = None
    id: str | None = None
    source: str | None = None
    """What it shares with the examples that must stay on its side of a split, such as a title."""
    word_locations: Sequence[str] = ()
    """Where each word was, if it had a line of its own."""
    sentence_ends: tuple[int, ...] = ()
    """In a document, the number of words up to the end of each sentence."""

    @property
    def passages(self) -> tuple[Passage, ...]:
        return self.text, *self.others
