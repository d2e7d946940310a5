"""Multi-sense skip-gram: several vectors for a word, of which its context chooses one.

Each word has a global vector, and each of its senses a vector and a centroid. The context is the
mean of the neighbours' global vectors, and the sense is the one whose centroid is nearest to it.
"""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Numbers
from jaxemb.layers.dense import einsum
from jaxemb.models import word2vec
from jaxemb.models.architecture import Ids, Layers, Params, States
from jaxemb.models.model_config import ModelConfig, TableRows, Traits
from jaxemb.models.transformer.encoder import EncoderOutput
from jaxemb.text.vocabularies.vocabulary import Vocabulary, fingerprint
from jaxemb.text.vocabularies.word_level import WordVocabulary

_SUBSAMPLED_WORDS = 300


class MultiSenseConfig(word2vec.Word2VecConfig):
    kind: Literal["multi_sense"] = "multi_sense"  # type: ignore[assignment]
    senses: int = Field(3, ge=2, le=32)
    ambiguous_words: TableRows = 30_000
    """So many of the commonest words have several senses, and the rest have one."""
    context: int = Field(15, ge=1, le=64)
    """How many words on each side choose the sense, in `embed`."""

    def traits(self) -> Traits:
        return Traits("multi-sense", self.width, 1, vocab_size=self.vocab_size, static=True)

    @property
    def ambiguous_ids(self) -> int:
        return min(self.ambiguous_words + len(WordVocabulary.SPECIAL_TOKENS), self.vocab_size)

    def sense_rows(self, ids: Numbers) -> Int[Array, "... senses"]:
        """A word's first sense has its id as its row. One with no others has that row repeated."""
        ids = jnp.asarray(ids)[..., None]
        others = self.senses - 1
        rows = self.vocab_size + others * ids + np.arange(others)
        return jnp.concatenate([ids, jnp.where(ids < self.ambiguous_ids, rows, ids)], axis=-1)


def unit_length(vectors: Array) -> Array:
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(axis=-1, keepdims=True) + 1e-24)


def context_of(
    weights: Float[Array, "rows words neighbours"],
    neighbours: Float[Array, "rows neighbours width"],
    centre: Float[Array, "width"],
) -> States:
    """The neighbours' mean direction from `centre`, which is what all words have in common."""
    return unit_length(einsum("rwn,rnd->rwd", weights, unit_length(neighbours - centre)))


def likeness(context: States, centroids: Float[Array, "rows words senses width"]) -> Array:
    return (context[..., None, :] * unit_length(centroids)).sum(axis=-1)


def _keep_probability(ids: Ids) -> Float[Array, "batch length"]:
    """About the chance that subsampling keeps a word: by Zipf's law, it grows with the rank."""
    return jnp.minimum(ids / _SUBSAMPLED_WORDS, 1)


class _Senses(nn.Module):
    config: MultiSenseConfig

    def setup(self) -> None:
        config = self.config
        shape = config.vocab_size + (config.senses - 1) * config.ambiguous_ids, config.width
        self.embedding = self.param("embedding", word2vec.small_uniform, shape)
        self.centroids = self.param("centroids", nn.initializers.normal(1e-4), shape)

    def __call__(self, ids: Ids, context: States) -> States:
        rows = self.config.sense_rows(ids)
        choice = likeness(context, self.centroids[rows]).argmax(axis=-1, keepdims=True)
        return self.embedding[jnp.take_along_axis(rows, choice, axis=-1)[..., 0]]


class MultiSense(word2vec.Word2Vec):
    """Word ids to their global vectors in layer 0, and their senses' vectors in layer 1."""

    config: MultiSenseConfig

    def setup(self) -> None:
        super().setup()
        self.senses = _Senses(self.config)
        self.centre = self.param("centre", nn.initializers.zeros, (self.config.width,))

    def __call__(
        self, word_ids: Ids, segment_ids: Ids | None = None, *, input_vectors: States | None = None
    ) -> EncoderOutput:
        """A word with no known neighbour gets the sense that suits its own global vector."""
        known = word2vec.is_word(word_ids)
        positions = jnp.arange(word_ids.shape[1])
        vectors = self.words(word_ids) if input_vectors is None else input_vectors
        distances = abs(positions[:, None] - positions)
        near = (distances > 0) & (distances <= self.config.context) & known[:, None, :]
        if segment_ids is not None:
            near &= segment_ids[:, :, None] == segment_ids[:, None, :]
        near = jnp.where(near.any(axis=-1, keepdims=True), near, distances == 0)
        context = context_of(near * _keep_probability(word_ids)[:, None, :], vectors, self.centre)
        layers = jnp.stack([vectors, self.senses(word_ids, context)]) * known[..., None]
        return EncoderOutput(layers[-1], layers)

    def layers_at(
        self, layers: tuple[int, ...], word_ids: Ids, segment_ids: Ids, *_: object
    ) -> Layers:
        return self(word_ids, segment_ids).layers[np.array(layers)]


def _senses(config: MultiSenseConfig, params: Params, word: int) -> np.ndarray:
    return params["senses"]["embedding"][np.unique(config.sense_rows(np.array(word)))]


def _adapt(params: Params, _config: ModelConfig, old: Vocabulary | None, new: Vocabulary) -> Params:
    if not old or fingerprint(old) != fingerprint(new):
        raise ConfigError(
            "A multi-sense model can train only with its own words. Set vocabulary.path to it too."
        )
    return params


MULTI_SENSE = word2vec.word_level_architecture(
    MultiSenseConfig, MultiSense, heads={}, objective="multi_sense", adapt=_adapt, senses=_senses
)
