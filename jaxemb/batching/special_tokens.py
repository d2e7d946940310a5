"""The one place where special tokens, such as [CLS] and [SEP], are added to a text or a pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int

from jaxemb.text.tokenizers import Tokenizer

TokenIds = Int[np.ndarray, "tokens ..."]
"""One id for each token. A model that spells its words has a row of character ids for each."""
SpecialTokens = Sequence[int] | np.ndarray
_PLACEHOLDER = -1


class Segment(NamedTuple):
    """What a model reads at once: a text, a pair or a window, with its special tokens."""

    tokens: TokenIds
    type_ids: Int[np.ndarray, "tokens"]
    kept: range
    """The positions whose vectors are wanted."""


@dataclass(frozen=True)
class Template:
    """Where a model wants its special tokens: `before` A `between` B `after`.

    For BERT that is `[CLS] A [SEP] B [SEP]`, and for XLNet `A <sep> B <sep> <cls>`.
    """

    before: SpecialTokens = ()
    between: SpecialTokens = ()
    after: SpecialTokens = ()
    second_type: int = 0
    """The token type of a pair's second text, and of the special tokens after it."""
    last_type: int = 0
    """The type of the very last token, if it has its own, as XLNet's <cls> does."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, num_types: int) -> Self:
        """The tokenizer's own template, for a model that has so many token types."""
        before, between, after, _, summary_type = tokenizer.post_processor
        has_types = num_types > 1 and tokenizer.pair_types
        last_type = summary_type if has_types and summary_type < num_types else 0
        return cls(before, between, after, int(has_types), last_type)

    def count(self, is_pair: bool = False) -> int:
        """How many special tokens it adds."""
        return len(self.before) + is_pair * len(self.between) + len(self.after)

    def room(self, length: int, is_pair: bool = False) -> int:
        """How many tokens of text fit in a segment of this length."""
        return length - self.count(is_pair)


def add_special_tokens(
    template: Template, first: TokenIds, second: TokenIds | None = None
) -> Segment:
    if second is None:
        parts = [template.before, first, template.after]
    else:
        parts = [template.before, first, template.between, second, template.after]
    tokens = np.concatenate([part for part in parts if len(part)] or [first], dtype=np.int32)

    type_ids = np.zeros(len(tokens), np.int32)
    if second is not None:
        second_start = len(tokens) - len(second) - len(template.after)
        type_ids[second_start:] = template.second_type
    if template.last_type:
        type_ids[-1] = template.last_type
    return Segment(tokens, type_ids, kept=range(len(tokens)))


def add_special_tokens_to_all(
    template: Template, tokens: Int[np.ndarray, "text"], lengths: Int[np.ndarray, "segments texts"]
) -> tuple[Int[np.ndarray, "tokens"], Int[np.ndarray, "tokens"], Bool[np.ndarray, "tokens"]]:
    """The tokens and types of many segments end to end, and which of the tokens are text.

    Pre-training cannot afford a Python call for each segment. So one segment is made, with a
    placeholder for each of its one or two texts, and each placeholder is repeated to its length.
    """
    pattern = add_special_tokens(template, *np.full((lengths.shape[1], 1), _PLACEHOLDER))
    repeats = np.ones((len(lengths), len(pattern.tokens)), int)
    repeats[:, pattern.tokens == _PLACEHOLDER] = lengths
    all_tokens = np.tile(pattern.tokens, len(lengths)).repeat(repeats.ravel())
    type_ids = np.tile(pattern.type_ids, len(lengths)).repeat(repeats.ravel())
    is_text = all_tokens == _PLACEHOLDER
    all_tokens[is_text] = tokens
    return all_tokens, type_ids, is_text
