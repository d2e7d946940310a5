"""CoVe (McCann et al., 2017): the encoder of a translation model, a BiLSTM over word vectors."""

import functools
import math
from typing import Literal, Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array
from pydantic import model_validator

from jaxemb.layers.dropout import dropout
from jaxemb.layers.execution import Layout, Remat, is_full
from jaxemb.layers.lstm import PlainLSTM
from jaxemb.models.architecture import Ids, Layers, ModelModule, Params, States
from jaxemb.models.growing import with_new_words, with_rows_by_word
from jaxemb.models.heads.decoder import DECODER_HEADS
from jaxemb.models.model_config import Depth, Dropout, ModelConfig, TableRows, Traits, Width
from jaxemb.models.transformer.encoder import EncoderOutput
from jaxemb.models.word2vec import word_level_architecture
from jaxemb.text.vocabularies.vocabulary import Vocabulary


class CoveConfig(ModelConfig):
    """The defaults are the paper's model."""

    kind: Literal["cove"] = "cove"
    vocab_size: TableRows = 50_000
    word_width: Width = 300
    width: Width = 300
    """Of each direction. A word's vector is twice as wide."""
    num_layers: Depth = 2
    dropout: Dropout = 0.2

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.word_width > 2 * self.width:
            raise ValueError("word_width may be at most twice the width, so that it fits layer 0")
        return self

    def traits(self) -> Traits:
        dim = 2 * self.width
        return Traits(
            "cove", dim, self.num_layers, dropout=self.dropout, vocab_size=self.vocab_size
        )

    def flops_per_token(self, length: int) -> float:
        inputs = self.word_width + (self.num_layers - 1) * 2 * self.width
        return 6 * 2 * (inputs + self.num_layers * self.width) * 4 * self.width


class BidirectionalLSTM(nn.Module):
    width: int
    dtype: DTypeLike
    layout: Layout

    @nn.compact
    def __call__(self, x: States, segment_ids: Ids) -> States:
        lstm = functools.partial(PlainLSTM, self.width, self.dtype, layout=self.layout)
        backward, _ = lstm(name="behind")(x[:, ::-1], segment_ids=segment_ids[:, ::-1])
        forward, _ = lstm(name="ahead")(x, segment_ids=segment_ids)
        return jnp.concatenate([forward, backward[:, ::-1]], axis=-1)


class Cove(ModelModule):
    """Word ids to contextual vectors. Unlike ELMo's, each layer reads both directions below it.

    Layer 0 is a word's own vector, repeated to the width of the others.
    """

    config: CoveConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def setup(self) -> None:
        config = self.config
        layer = nn.remat(BidirectionalLSTM) if is_full(self.remat) else BidirectionalLSTM
        initializer = nn.initializers.normal(1.0)
        self.words = nn.Embed(config.vocab_size, config.word_width, embedding_init=initializer)
        self.lstm = [layer(config.width, self.dtype, self.layout) for _ in range(config.num_layers)]

    def __call__(
        self, word_ids: Ids, *, deterministic: bool = True, input_vectors: States | None = None
    ) -> EncoderOutput:
        """A row is one sentence, padded with id 0. `input_vectors` replace the words' own."""
        is_word = word_ids > 0
        vectors = self.words(word_ids) if input_vectors is None else input_vectors
        states = self._read(vectors, is_word.astype(int), self.config.num_layers, deterministic)
        layers = jnp.where(is_word[..., None], jnp.stack(states), 0)
        return EncoderOutput(layers[-1], layers)

    def layers_at(
        self,
        layers: tuple[int, ...],
        word_ids: Ids,
        segment_ids: Ids,
        _type_ids: Array | None,
        deterministic: bool,
    ) -> Layers:
        states = self._read(self.words(word_ids), segment_ids, max(layers), deterministic)
        return jnp.stack([states[layer] for layer in layers])

    def _read(self, x: States, segment_ids: Ids, depth: int, deterministic: bool) -> list[States]:
        dim = 2 * self.config.width
        states = [jnp.tile(x, math.ceil(dim / x.shape[-1]))[..., :dim]]
        for lstm in self.lstm[:depth]:
            x = lstm(dropout(self, x, self.config.dropout, deterministic), segment_ids)
            states.append(x)
        return states


def _with_new_words_on_both_sides(
    params: Params, config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    assert old
    params = with_rows_by_word(params, config, old, new)
    softmax = params["heads"].get("target_softmax")
    if not softmax:
        return params
    moved = with_new_words({"heads": {"softmax": softmax}}, config, old.target, new.target or new)
    return params | {"heads": params["heads"] | {"target_softmax": moved["heads"]["softmax"]}}


COVE = word_level_architecture(
    CoveConfig,
    Cove,
    heads=DECODER_HEADS,
    objective="translation",
    adapt=_with_new_words_on_both_sides,
)
