"""The ways of running a model over many texts. An architecture names the one that suits it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

import flax.linen as nn
from jax.sharding import Mesh

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.inference.elmo_runner import ElmoRunner
from jaxemb.inference.packed_runner import PackedRunner
from jaxemb.inference.pooling import Encoded
from jaxemb.text.words import Text


class Runner(Protocol):
    def __init__(self, module: nn.Module, model: StoredModel, mesh: Mesh, warm_up: Sequence[str]):
        """Only checks its arguments. Weights go to the devices when they are first needed."""

    def start(
        self, texts: Sequence[Text], layers: Sequence[int], notes: Counter[str]
    ) -> Callable[[], list[Encoded]]:
        """Set the devices to work. The function returned waits for the result."""

    def report(self, notes: Counter[str]) -> None:
        """Warn of what `start` has counted."""


RUNNERS: dict[str, type[Runner]] = {"packed": PackedRunner, "lanes": ElmoRunner}
