"""How the words of a text lie among the tokens that a model reads."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxemb.text.words import Span


class Tokens(NamedTuple):
    """Of one text. ELMo's pieces are its words, and it has no markers."""

    markers: int
    """How many tokens come before the first piece."""
    ranges: Int[np.ndarray, "words 2"]
    """Each word's first piece, and one past its last."""
    label_pieces: Callable[[], tuple[list[str], list[Span]]]
