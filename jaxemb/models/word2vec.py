"""word2vec: a table with one vector for each word."""

import functools
from typing import Literal, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxemb.layers.execution import Remat
from jaxemb.models.architecture import Architecture, Ids, Layers, ModelModule, Params, States
from jaxemb.models.growing import with_rows_by_word
from jaxemb.models.heads.pretraining_heads import context_table
from jaxemb.models.model_config import ModelConfig, TableRows, Traits, Width
from jaxemb.models.transformer.encoder import EncoderOutput
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.vocabularies.word_tokens import WordIds


class Word2VecConfig(ModelConfig):
    kind: Literal["word2vec"] = "word2vec"
    vocab_size: TableRows = 100_000
    width: Width = 100

    def traits(self) -> Traits:
        return Traits("word2vec", self.width, 0, vocab_size=self.vocab_size, static=True)


def small_uniform(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    return jax.random.uniform(key, shape, dtype, -0.5, 0.5) / shape[-1]


def is_word(word_ids: Array) -> Array:
    """False for padding and for the special tokens, of which the unknown word is one."""
    return word_ids >= len(WordVocabulary.SPECIAL_TOKENS)


class Word2Vec(ModelModule):
    """Word ids to vectors, which are zeros for anything but a known word."""

    config: Word2VecConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def setup(self) -> None:
        config = self.config
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=small_uniform)

    def __call__(self, word_ids: Ids, *, input_vectors: States | None = None) -> EncoderOutput:
        vectors = self.words(word_ids) if input_vectors is None else input_vectors
        vectors = vectors * is_word(word_ids)[..., None]
        return EncoderOutput(vectors, vectors[None])

    def layers_at(
        self, layers: tuple[int, ...], word_ids: Ids, segment_ids: Ids, *_: object
    ) -> Layers:
        return jnp.stack([self(word_ids).last] * len(layers))


def _word_ids(config: ModelConfig, vocabulary: Vocabulary | None) -> WordIds:
    """A table of static vectors learns none for the unknown word."""
    return WordIds(cast(WordVocabulary, vocabulary), reads_unknown=not config.traits().static)


def _rows_of_words(module: nn.Module, params: Params, word_ids: Array) -> Array:
    return params["words"]["embedding"][word_ids]


word_level_architecture = functools.partial(
    Architecture,
    unit="words",
    adapt=with_rows_by_word,
    input_vectors=_rows_of_words,
    word_tokens=_word_ids,
)
"""An `Architecture` that by default reads word ids, and has its table at `words/embedding`."""

WORD2VEC = word_level_architecture(
    Word2VecConfig, Word2Vec, heads={"contexts": context_table}, objective="skip_gram"
)
