"""The objectives of word2vec (skip-gram and CBOW), of Char2vec, and of multi-sense skip-gram."""

import functools
from typing import Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxemb.layers.basic import Numbers
from jaxemb.layers.dense import einsum
from jaxemb.models.architecture import Params
from jaxemb.models.char2vec import Char2VecConfig
from jaxemb.models.multi_sense import MultiSenseConfig, context_of, likeness
from jaxemb.models.registry import layers_at
from jaxemb.pretraining.corpus.token_shards import Corpus
from jaxemb.pretraining.data.contexts import ContextBatch
from jaxemb.pretraining.data.sampling import Rows
from jaxemb.pretraining.objectives.negative_sampling import (
    NegativeSampling,
    NegativeSamplingConfig,
    Vectors,
    damped,
)
from jaxemb.pretraining.objectives.objective import Setup
from jaxemb.text.characters import spell
from jaxemb.training.loss import Carry, Keys, Outcome, Score

_UNUSED = 0.05  # A centroid with a smaller norm has seen next to no context.


class SkipGramConfig(NegativeSamplingConfig):
    name: Literal["skip_gram"] = "skip_gram"


class BagOfWordsConfig(NegativeSamplingConfig):
    name: Literal["cbow"] = "cbow"


class _TwoTables(NegativeSampling):
    kinds = ("word2vec",)
    sums_gradients = True

    def _vectors(
        self, params: Params, batch: ContextBatch, inputs: slice, pairs: int
    ) -> tuple[Vectors, Vectors]:
        """The input vectors of some of the words, and the output vectors of words and noise."""
        input_updates, output_updates = self.updates(batch, pairs)
        words, contexts = params["model"]["words"], params["heads"]["contexts"]
        return (
            damped(words["embedding"][batch["words"][:, inputs]], input_updates[:, inputs]),
            damped(contexts["embedding"][self.outputs(batch)], output_updates),
        )


class SkipGram(_TwoTables):
    """Each word predicts each of its neighbours."""

    Config = SkipGramConfig

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        return {
            "model/words": batch["words"][:, self.centres],
            "heads/contexts": self.outputs(batch),
        }

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        centres, outputs = self._vectors(params, batch, self.centres, self.config.window + 1)
        pairs = self.neighbours(batch, batch["radii"])
        return Outcome({"context_loss": self.score(batch, centres, outputs, pairs)}, {})


class BagOfWords(_TwoTables):
    """The mean of a word's neighbours predicts it."""

    Config = BagOfWordsConfig

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        return {"model/words": batch["words"], "heads/contexts": self.outputs(batch)}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        words, outputs = self._vectors(params, batch, slice(None), 1)
        near = self.neighbours(batch, batch["radii"])
        total = einsum("rcw,rwd->rcd", near, words)
        count = near.sum(axis=-1, keepdims=True)
        # As in the original, each neighbour gets the whole gradient of the mean, and not its share.
        mean = jax.lax.stop_gradient(total / jnp.maximum(count, 1) - total) + total
        itself = jnp.eye(near.shape[-1])[self.centres] * (count > 0)
        return Outcome({"context_loss": self.score(batch, mean, outputs, itself)}, {})


class SpelledSkipGramConfig(NegativeSamplingConfig):
    name: Literal["char2vec"] = "char2vec"


class SpelledBatch(ContextBatch):
    characters: Int[np.ndarray, "rows centres characters"]


class SpelledSkipGram(NegativeSampling):
    """Char2vec: skip-gram, with each centre's vector composed from its letters."""

    Config = SpelledSkipGramConfig
    kinds = ("char2vec",)
    model: Char2VecConfig

    def __init__(self, config: SpelledSkipGramConfig, setup: Setup):
        super().__init__(config, setup)
        length = self.model.word_length
        self._spellings = functools.cache(
            lambda corpus: spell(corpus.known_spellings.tolist(), length).astype(np.int16)
        )

    def batch(self, corpus: Corpus, rows: Rows, length: int) -> SpelledBatch:
        batch = super().batch(corpus, rows, length)
        return {**batch, "characters": self._spellings(corpus)[batch["words"][:, self.centres]]}

    def blank_batch(self, batch_size: int, length: int) -> dict[str, jax.ShapeDtypeStruct]:
        characters = jax.ShapeDtypeStruct((batch_size, length, self.model.word_length), np.int16)
        return super().blank_batch(batch_size, length) | {"characters": characters}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        characters = cast(SpelledBatch, batch)["characters"]
        lines = batch["lines"][:, self.centres]
        centres = layers_at(self.module, params["model"], [0], characters, lines)[0]
        outputs = params["heads"]["contexts"]["embedding"][self.outputs(batch)]
        pairs = self.neighbours(batch, batch["radii"])
        return Outcome({"context_loss": self.score(batch, centres, outputs, pairs)}, {})


class MultiSenseSkipGramConfig(NegativeSamplingConfig):
    name: Literal["multi_sense"] = "multi_sense"


class MultiSenseSkipGram(NegativeSampling):
    """The sense that a context chooses is the one that learns to predict it.

    The centroids are running means: a gradient step on the squared distance moves them.
    """

    Config = MultiSenseSkipGramConfig
    kinds = ("multi_sense",)
    sums_gradients = True
    model: MultiSenseConfig

    def __init__(self, config: MultiSenseSkipGramConfig, setup: Setup):
        super().__init__(config, setup)
        self.loss_weights |= {"centroid_loss": 1.0}

    def rows_used(self, batch: ContextBatch, keys: Keys) -> dict[str, Numbers]:
        senses = self.model.sense_rows(batch["words"][:, self.centres])
        return {"model/words": self.outputs(batch), "model/senses": senses}

    def __call__(
        self, params: Params, carry: Carry, batch: ContextBatch, keys: Keys | None
    ) -> Outcome:
        model = params["model"]
        window = self.config.window
        input_updates, output_updates = self.updates(batch, window + 1)
        outputs = damped(model["words"]["embedding"][self.outputs(batch)], output_updates)
        words = outputs[:, : batch["words"].shape[1]]
        near = self.neighbours(batch, window)
        context = jax.lax.stop_gradient(context_of(near, words, model["centre"]))

        rows = self.model.sense_rows(batch["words"][:, self.centres])
        candidates = jax.lax.stop_gradient(model["senses"]["centroids"][rows])
        fit = likeness(context, candidates)
        if keys:  # An unused sense wins its first few contexts, or it might never get any.
            fit += jnp.where(jnp.linalg.norm(candidates, axis=-1) < _UNUSED, 2, 0)
        chosen = jnp.take_along_axis(rows, fit.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
        senses = damped(model["senses"]["embedding"][chosen], input_updates[:, self.centres])
        centroids = damped(model["senses"]["centroids"][chosen], input_updates[:, self.centres])

        pairs = self.neighbours(batch, batch["radii"])
        has_context = near.max(axis=-1) * (batch["radii"] > 0)
        distances = _half_square(centroids - context)
        typical = jax.lax.stop_gradient(words[:, self.centres])
        # Each context pulls at the one centre, so those pulls are averaged and not added.
        distances += _half_square(model["centre"] - typical) / batch["batch_centres"]
        losses = {
            "context_loss": self.score(batch, senses, outputs, pairs),
            "centroid_loss": Score.of(distances, has_context),
        }
        return Outcome(losses, {})


def _half_square(vectors: Array) -> Array:
    return jnp.square(vectors).sum(axis=-1) / 2
