"""Char2vec's objective: skip-gram, with each centre's vector composed from its letters."""

import functools
from typing import Literal, cast

import jax
import numpy as np
from jaxtyping import Int

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.models.architecture import Params
from jaxemb.models.char2vec import Char2VecConfig
from jaxemb.models.registry import layers_at
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.contexts import ContextBatch
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.pretraining.objectives.negative_sampling import NegativeSampling, NegativeSamplingConfig
from jaxemb.pretraining.objectives.objective import Setup
from jaxemb.text.characters import spell
from jaxemb.training.loss import Carry, Keys, Outcome


class SpelledSkipGramConfig(NegativeSamplingConfig):
    name: Literal["char2vec"] = "char2vec"


class SpelledBatch(ContextBatch):
    characters: Int[np.ndarray, "rows centres characters"]


class SpelledSkipGram(NegativeSampling):
    Config, kinds = SpelledSkipGramConfig, ("char2vec",)

    def __init__(self, config: SpelledSkipGramConfig, setup: Setup):
        super().__init__(config, setup)
        self._word_length = length = cast(Char2VecConfig, setup.model).word_length
        self._spellings = functools.cache(
            lambda corpus: spell(corpus.known_spellings.tolist(), length).astype(np.int16)
        )

    @classmethod
    def scoring(cls, stored: StoredModel) -> dict[str, str] | None:
        return {}

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> SpelledBatch:
        batch = super().batch(corpus, rows, length)
        return {**batch, "characters": self._spellings(corpus)[batch["words"][:, self.centres]]}

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        characters = jax.ShapeDtypeStruct((batch_size, length, self._word_length), np.int16)
        return super().blank_batch(batch_size, length) | {"characters": characters}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        characters, lines = cast(SpelledBatch, batch)["characters"], batch["lines"][:, self.centres]
        centres = layers_at(self.module, params["model"], [0], characters, lines)[0]
        outputs = params["heads"]["contexts"]["embedding"][self.outputs(batch)]
        pairs = self.neighbours(batch, batch["radii"])
        return Outcome({"context_loss": self.score(batch, centres, outputs, pairs)}, {})
