"""Running a model that reads whole words, and sees few of their neighbours or none."""

import abc
import itertools
from collections import Counter
from collections.abc import Sequence

import flax.linen as nn
import numpy as np
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.errors import ConfigError
from jaxemb.inference.options import Input
from jaxemb.inference.packer import Packer, Segment
from jaxemb.inference.pooling import Calls
from jaxemb.inference.requests import Request, lone_texts
from jaxemb.inference.tokens import Tokens
from jaxemb.inference.windows import make_windows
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
            raise ConfigError("A warm-up is for ELMo. This model keeps no state to warm.")
        self._tokens = word_tokens(model.config, model.vocabulary)
        self.packer = Packer(module, model, mesh)

    def _lay_out(self, texts: list[list[str]], notes: Counter[str]) -> Calls:
        words = list(itertools.chain.from_iterable(texts))
        notes["lost"] += self._tokens.count_lost(words)
        each = np.split(self._tokens.encode(words), np.cumsum(list(map(len, texts)))[:-1])
        return self.packer.lay_out(list(map(_segments, each)))

    def report(self, notes: Counter[str]) -> None:
        self._tokens.warn_of_lost(notes["lost"])


def _segments(tokens: np.ndarray) -> list[Segment]:
    windows = make_windows(len(tokens), _WINDOW, np.arange(len(tokens))) if len(tokens) else []
    return [
        Segment(tokens[seen], range(kept.start - seen.start, kept.stop - seen.start))
        for seen, kept in windows
    ]
