"""What a network reads for an example, and how such items are packed into rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from jaxtyping import Float, Int, Shaped

from jaxemb.batching.packing import Slot, pack
from jaxemb.batching.special_tokens import Template, add_special_tokens

_LENGTHS = (32, 64, 128, 256, 384, 512)


class TaskBatch(TypedDict):
    """Items packed into rows. From `piece_ids` on, a backbone gets just what it reads."""

    segment_ids: Int[np.ndarray, "rows length"]
    type_ids: Int[np.ndarray, "rows length"]
    groups: Int[np.ndarray, "rows length"]
    """0 where no score is read. The places of one item share a number within their row."""
    places: NotRequired[Int[np.ndarray, "rows length"]]
    """In a document's row, the tokens that the head reads. `groups` and `targets` follow these."""
    targets: NotRequired[Shaped[np.ndarray, "rows length ..."]]
    piece_ids: NotRequired[Int[np.ndarray, "rows length"]]
    words: NotRequired[Int[np.ndarray, "rows length ..."]]
    """As a language model of words takes them: by ids, or spelled."""
    characters: NotRequired[Int[np.ndarray, "rows length characters"]]
    word_ids: NotRequired[Int[np.ndarray, "rows length"]]
    word_dropout: NotRequired[Float[np.ndarray, "rows length"]]
    static: NotRequired[Float[np.ndarray, "rows length width"]]
    features: NotRequired[Float[np.ndarray, "rows length layers width"]]


class Tokens(NamedTuple):
    """A text as a backbone tokenizes it, into pieces or words."""

    ids: Int[np.ndarray, "tokens"]
    spans: Int[np.ndarray, "tokens 2"]
    words: Int[np.ndarray, "words 2"]
    """Each word's first token, and one past its last."""


@dataclass(frozen=True, kw_only=True)
class TaskTemplate(Template):
    """A backbone's special tokens, and what else a task must know to lay its texts out."""

    mark: int
    """Goes on each side of a predicate."""
    causal: bool = False
    """Whether a token sees only those before it."""
    summary_last: bool = False
    """Whether the special token that stands for the whole input is the last of `after`."""

    @property
    def reads_last(self) -> bool:
        """Whether a text is summed up at its end, and not at its start."""
        return self.causal or self.summary_last

    def join(self, first: np.ndarray, second: np.ndarray | None = None) -> np.ndarray:
        """Three rows: the tokens, their segment (all 0), and their types."""
        tokens, types, _ = add_special_tokens(self, first, second)
        if not len(tokens):
            tokens, types, _ = add_special_tokens(self, np.array([self.mark]))
        return np.array([tokens, np.zeros_like(types), types], np.int32)


class Item(NamedTuple):
    """What must lie together in one row: a text, a pair, a window, or all of a set of choices."""

    layout: Int[np.ndarray, "3 tokens"]
    """As from `TaskTemplate.join`."""
    places: Int[np.ndarray, "places"]
    """Where the head's scores are read."""
    targets: np.ndarray | None = None
    """For each of those places."""
    notes: object = None
    """What decoding needs."""
    groups: Int[np.ndarray, "places"] | None = None
    """In a document, the number of each place's sentence, from 1."""

    def size(self) -> int:
        return self.layout.shape[1]


def row_length(longest: int, least: int) -> int:
    wanted = max(longest, least)
    return next((n for n in _LENGTHS if n >= wanted), -(-wanted // 256) * 256)


def plan_batch(items: Sequence[Item], least: int, parts: int) -> tuple[list[Slot], int, int]:
    """Places for the items, and the batch's rows and length, which are among a few that recur."""
    sizes = [item.size() for item in items]
    length = row_length(max(sizes), least)
    places = pack(sizes, length)
    each = places[-1].row // parts + 1
    step = 1 << max(each.bit_length() - 4, 0)  # eight sizes in each doubling
    return places, -(-each // step) * step * parts, length


def lay_out(
    items: Sequence[Item], places: Iterable[Slot], rows: range, length: int
) -> dict[str, np.ndarray]:
    """Some rows of a `TaskBatch`, with `tokens` still in place of the backbone's inputs."""
    layout = np.zeros((3, len(rows), length), np.int32)
    batch = {"tokens": layout[0], "segment_ids": layout[1], "type_ids": layout[2]}
    batch["groups"] = np.zeros_like(layout[0])
    if (like := items[0].targets) is not None:
        batch["targets"] = np.zeros((len(rows), length, *like.shape[1:]), like.dtype)
    for index, row, start in (place for place in places if place.row in rows):
        item, row = items[index], row - rows.start
        segment = layout[1, row].max() + 1
        layout[:, row, start : start + item.size()] = item.layout + np.array([[0], [segment], [0]])
        batch["groups"][row, start + item.places] = segment
        if item.targets is not None:
            batch["targets"][row, start + item.places] = item.targets
    return batch
