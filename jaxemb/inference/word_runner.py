"""Running a model that reads whole words, over windows of them in packed rows."""

import abc
import itertools
from collections import Counter
from collections.abc import Sequence

import flax.linen as nn
import numpy as np
from jax.sharding import Mesh

from jaxemb.batching.windows import make_windows
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError
from jaxemb.inference.options import Input
from jaxemb.inference.pooling import Calls
from jaxemb.inference.requests import Request, lone_texts
from jaxemb.inference.runner import Packer, Segment
from jaxemb.inference.tokens import Tokens
from jaxemb.models.registry import word_tokens
from jaxemb.text.words import Text, split_words

_WINDOW = 512  # words. Each is then at least a quarter of this from a window's edge


class WholeWords(abc.ABC):
    """A runner whose tokens are words. It reads a text of any length, and has no markers."""

    def prepare_words(
        self, requests: Sequence[Request], notes: Counter[str]
    ) -> tuple[Calls, list[Tokens]]:
        texts = lone_texts(requests)
        return self._lay_out([text.words for text in texts], notes), list(map(Tokens.of, texts))

    def prepare_sentences(
        self, texts: Sequence[Input], prompt: str, max_length: int, notes: Counter[str]
    ) -> tuple[Calls, int]:
        first = split_words(prompt)
        return self._lay_out([first + Text.of(text).words for text in texts], notes), len(first)

    @abc.abstractmethod
    def _lay_out(self, texts: list[list[str]], notes: Counter[str]) -> Calls: ...


class WordRunner(WholeWords):
    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        if warm_up:
            raise ConfigError("A warm-up is for ELMo alone. Leave it out for this model.")
        self._tokens = word_tokens(model.config, model.vocabulary)
        self.packer = Packer(module, model, mesh)
        self._opening = self._tokens.markers[0] if model.config.traits().causal else None

    def _lay_out(self, texts: list[list[str]], notes: Counter[str]) -> Calls:
        words = list(itertools.chain.from_iterable(texts))
        notes["lost"] += self._tokens.count_lost(words)
        each = np.split(self._tokens.encode(words), np.cumsum(list(map(len, texts)))[:-1])
        return self.packer.lay_out([word_segments(own, self._opening) for own in each])

    def report(self, notes: Counter[str]) -> None:
        self._tokens.warn_of_lost(notes["lost"])


def word_segments(tokens: np.ndarray, opening: np.ndarray | None) -> list[Segment]:
    """The windows over a text. A causal model reads its `opening` marker before each."""
    if not len(tokens):
        return []
    segments, before = [], [] if opening is None else [opening[None]]
    for seen, kept in make_windows(len(tokens), _WINDOW, np.arange(len(tokens)), bool(before)):
        shift = len(before) - seen.start
        places = range(kept.start + shift, kept.stop + shift)
        segments.append(Segment(np.concatenate([*before, tokens[seen]]), places))
    return segments
