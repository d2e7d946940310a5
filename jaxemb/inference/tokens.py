"""How the words of a text lie among the tokens that a model reads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.text.words import Text


class Tokens(NamedTuple):
    """Of one text."""

    text: Text
    """With its pair, if it has one."""
    markers: int
    """How many tokens come before the first piece."""
    ranges: Int[np.ndarray, "words 2"]
    """Each word's first piece, and one past its last."""
    spans: Int[np.ndarray, "pieces 2"]
    """Each piece's characters."""
    label_pieces: Callable[[], list[str]]

    @classmethod
    def of(cls, text: Text) -> "Tokens":
        """For a model whose tokens are words."""
        ranges = np.arange(len(text.words))[:, None] + np.arange(2)
        return cls(text, 0, ranges, np.array(text.spans, int).reshape(-1, 2), lambda: text.words)
