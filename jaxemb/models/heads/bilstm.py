"""The task model of the ELMo paper: a BiLSTM over word vectors and a mix of frozen layers."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array
from pydantic import Field

from jaxemb.config import Config
from jaxemb.layers.char_cnn import CharCNN
from jaxemb.layers.dense import Dense, einsum
from jaxemb.layers.dropout import dropout
from jaxemb.layers.lstm import LSTMState, ProjectedLSTM, restarts_of
from jaxemb.layers.scalar_mix import ScalarMix
from jaxemb.models.architecture import Ids, States
from jaxemb.models.model_config import Dropout, Width
from jaxemb.text.characters import NUM_CHARACTERS

WORD_LENGTH = 16
_FILTERS = ((3, 64),)
_WORD_DROPOUT = 0.1  # This trains the vector of the unknown word.


class BiLSTMConfig(Config):
    width: Width = 200
    """Of each direction."""
    num_layers: int = Field(default=1, ge=0, le=512)
    """With none, the head reads the words' vectors themselves."""
    word_width: int = Field(default=64, ge=0, le=65_536)
    characters: bool = True
    dropout: Dropout = 0.5
    layers: Literal["all"] | int | tuple[int, ...] = "all"
    """The language model's layers to mix."""
    pooling: Literal["mean", "first", "last", "max"] = "mean"
    mix_above: bool = False
    vectors: str | None = None
    """A GloVe or word2vec file."""


def pool_texts(x: States, text_ids: Ids) -> States:
    """At each position, the maximum and the mean over its text. Ids are below twice the length."""

    def pool_row(row: Array, ids: Array) -> Array:
        count = 2 * len(ids) + 2
        sizes = jnp.maximum(jnp.bincount(ids, length=count), 1)[:, None]
        mean = jax.ops.segment_sum(row, ids, count) / sizes
        return jnp.concatenate([jax.ops.segment_max(row, ids, count)[ids], mean[ids]], axis=-1)

    return jax.vmap(pool_row)(x, text_ids)


class BiLSTMLayers(nn.Module):
    config: BiLSTMConfig
    dtype: DTypeLike

    @nn.compact
    def __call__(self, x: States, text_ids: Ids, deterministic: bool) -> States:
        width = self.config.width
        zeros = LSTMState.zeros(len(x), width)

        def read(name: str, x: States, ids: Ids) -> States:
            lstm = ProjectedLSTM(width, None, None, self.dtype, name=name)
            return lstm(x, zeros, True, restarts=restarts_of(ids, zeros))[0]

        for layer in range(self.config.num_layers):
            x = dropout(self, x, self.config.dropout, deterministic)
            x = Dense(width, dtype=self.dtype, name=f"input_{layer}")(x).astype(jnp.float32)
            backward = read(f"backward_{layer}", x[:, ::-1], text_ids[:, ::-1])[:, ::-1]
            forward = read(f"forward_{layer}", x, text_ids)
            x = jnp.concatenate([forward, backward], axis=-1)
        return x


class BiLSTM(nn.Module):
    """Packed rows of words to states. In a pair, each text then attends to the other."""

    config: BiLSTMConfig
    num_words: int
    pairs: bool
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, batch: dict[str, Array], deterministic: bool) -> States:
        config = self.config
        # The ids of the two texts of a pair differ only in their lowest bit.
        text_ids = 2 * batch["segment_ids"] + batch["type_ids"]

        def mix(name: str) -> list[States]:
            if "features" not in batch:
                return []
            layers = jnp.moveaxis(batch["features"], 2, 0).astype(jnp.float32)
            # Layers differ widely in scale, which would sway the weights that we report.
            return [ScalarMix(normalize=True, name=name)(layers)]

        x = jnp.concatenate([*self._words(batch, deterministic), *mix("mix")], axis=-1)
        x = BiLSTMLayers(config, self.dtype, name="read")(x, text_ids, deterministic)
        if self.pairs:
            is_other = text_ids[:, :, None] == text_ids[:, None, :] ^ 1
            scores = einsum("bqw,bkw->bqk", x, x) * x.shape[-1] ** -0.5
            weights = nn.softmax(jnp.where(is_other, scores, -1e30)) * is_other
            other = einsum("bqk,bkw->bqw", weights, x)
            compared = jnp.concatenate([x, other, x - other, x * other], axis=-1)
            x = BiLSTMLayers(config, self.dtype, name="compare")(compared, text_ids, deterministic)
        return jnp.concatenate([x, *mix("mix_above")], axis=-1) if config.mix_above else x

    def _words(self, batch: dict[str, Array], deterministic: bool) -> list[States]:
        """What is known of each word without its context."""
        config = self.config
        ids = batch["word_ids"]
        parts = [batch["static"]] if "static" in batch else []
        if config.word_width:
            kept = dropout(self, jnp.ones(ids.shape), _WORD_DROPOUT, deterministic) > 0
            parts.append(nn.Embed(self.num_words, config.word_width, name="words")(ids * kept))
        if config.characters:
            cnn = CharCNN(NUM_CHARACTERS, 16, _FILTERS, "relu", 0, 64, self.dtype, name="spelling")
            parts.append(cnn(batch["characters"]))
        return parts
