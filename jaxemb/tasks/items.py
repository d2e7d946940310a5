"""What a network reads for an example, and a list that holds many such items compactly."""

import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Array, Float, Int, Shaped
from numpy.typing import DTypeLike

from jaxemb.batching.special_tokens import Segment, Template, TokenIds, add_special_tokens
from jaxemb.tasks.data.examples import Passage
from jaxemb.text.alignment import Tokens


class TaskBatch(TypedDict):
    """Items packed into rows. From `piece_ids` on, a backbone gets only the keys that it reads."""

    segment_ids: Int[np.ndarray, "rows length"]
    type_ids: Int[np.ndarray, "rows length"]
    groups: Int[np.ndarray, "rows length"]
    """0 where no score is read. The positions of one item share a number within their row."""
    positions: NotRequired[Int[np.ndarray, "rows length"]]
    """In a document's row, the tokens that the head reads. `groups` and `targets` follow these."""
    targets: NotRequired[Shaped[np.ndarray, "rows length ..."]]
    piece_ids: NotRequired[Int[np.ndarray, "rows length"]]
    words: NotRequired[Int[np.ndarray, "rows length ..."]]
    """For a word-level language model: an id for each word, or the ids of its characters."""
    characters: NotRequired[Int[np.ndarray, "rows length characters"]]
    word_ids: NotRequired[Int[np.ndarray, "rows length"]]
    word_dropout: NotRequired[Float[np.ndarray, "rows length"]]
    static: NotRequired[Float[np.ndarray, "rows length width"]]
    features: NotRequired[Float[np.ndarray, "rows length layers width"]]


@dataclass(frozen=True, kw_only=True)
class TaskTemplate(Template):
    """A backbone's special tokens, and which of them a task's head should read."""

    mark: int
    """The token that goes on each side of a predicate, and stands in for an empty text."""
    causal: bool = False
    """Whether a token sees only those before it."""
    summary_last: bool = False
    """Whether the special token that stands for the whole input is the last of `after`."""

    def segment(self, first: TokenIds, second: TokenIds | None = None) -> Segment:
        """A text or a pair with its special tokens. It is never empty, so it can be scored."""
        segment = add_special_tokens(self, first, second)
        return segment if len(segment.tokens) else add_special_tokens(self, np.array([self.mark]))


class Item(NamedTuple):
    """What must lie together in one row: a text, a pair, a window, or all of a set of choices."""

    segments: Sequence[Segment]
    positions: Int[np.ndarray, "positions"]
    """Where the head's scores are read, counted through the segments laid end to end."""
    targets: np.ndarray | None = None
    """One row for each of those positions."""
    notes: object = None
    """Anything that decoding needs."""
    groups: Int[np.ndarray, "positions"] | None = None
    """In a document, the number of each position's sentence, from 1."""

    def size(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)


Tokenized = Mapping[Passage, Tokens]
HeadScores = Float[Array, "rows length outputs"]
Outputs = Sequence[tuple[Item, Float[np.ndarray, "positions outputs"]]]
"""An example's items, each with the head's scores at its positions."""


class ItemList(Sequence[Item]):
    """Each NumPy array costs over 100 bytes besides its numbers, so an item is built on demand."""

    def __init__(self) -> None:
        self._tokens = _RaggedArray(np.int32)
        self._type_ids = _RaggedArray(np.uint8)
        self._first_segments = array.array("q", [0])
        self._positions = _RaggedArray(np.int32)
        self._targets = _RaggedArray()
        self._notes: list[object] = []
        self._groups = _RaggedArray(np.int32)

    def append(self, item: Item) -> None:
        for segment in item.segments:
            self._tokens.append(segment.tokens)
            self._type_ids.append(segment.type_ids)
        self._first_segments.append(len(self._tokens))
        self._positions.append(item.positions)
        self._notes.append(item.notes)
        if item.targets is not None:
            self._targets.append(item.targets)
        if item.groups is not None:
            self._groups.append(item.groups)

    def __len__(self) -> int:
        return len(self._notes)

    def __getitem__(self, index: int) -> Item:  # type: ignore[override]
        index = range(len(self))[index]  # This checks the bounds, and allows a negative index.
        segments = []
        for number in range(self._first_segments[index], self._first_segments[index + 1]):
            tokens = self._tokens[number]
            segments.append(Segment(tokens, self._type_ids[number], kept=range(len(tokens))))
        targets = self._targets[index] if self._targets else None
        groups = self._groups[index] if self._groups else None
        return Item(segments, self._positions[index], targets, self._notes[index], groups)


class _RaggedArray:
    """Arrays that differ only in length, end to end in one buffer."""

    def __init__(self, dtype: DTypeLike | None = None):
        self._buffer = bytearray()
        self._offsets = array.array("q", [0])
        self._dtype = dtype
        self._row_shape: tuple[int, ...] = ()

    def append(self, values: np.ndarray) -> None:
        values = np.asarray(values, self._dtype)
        self._dtype, self._row_shape = values.dtype, values.shape[1:]
        self._buffer += values.tobytes()
        self._offsets.append(len(self._buffer))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        data = self._buffer[self._offsets[index] : self._offsets[index + 1]]
        return np.frombuffer(data, self._dtype).reshape(-1, *self._row_shape)
