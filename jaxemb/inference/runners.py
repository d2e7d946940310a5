"""The ways of running a model over many texts. An architecture names the one that suits it."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import flax.linen as nn
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.inference.elmo_runner import ElmoRunner
from jaxemb.inference.options import Input
from jaxemb.inference.packed_runner import PackedRunner
from jaxemb.inference.pooling import Calls
from jaxemb.inference.requests import Request
from jaxemb.inference.runner import Packer
from jaxemb.inference.tokens import Tokens
from jaxemb.inference.word_runner import WordRunner


class Runner(Protocol):
    packer: Packer
    """For tokens that the caller has made."""

    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        """Only checks its arguments. Weights go to the devices when they are first needed."""

    def prepare_words(
        self, requests: Sequence[Request], notes: Counter[str]
    ) -> tuple[Calls, list[Tokens]]:
        """Lay out the whole of each text, so that every word has a token. A blank text has none."""

    def prepare_sentences(
        self, texts: Sequence[Input], prompt: str, max_length: int, notes: Counter[str]
    ) -> tuple[Calls, int]:
        """Lay out each text after the prompt, and count those that are cut as "too long".

        Also gives how many of a text's first tokens are the prompt's, with any start marker.
        """

    def report(self, notes: Counter[str]) -> None:
        """Warn of what was counted in preparing."""


RUNNERS: dict[str, type[Runner]] = {
    "packed": PackedRunner,
    "lanes": ElmoRunner,
    "words": WordRunner,
}
