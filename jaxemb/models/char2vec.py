"""Char2vec: a word's vector from its letters, by attention over the points where it could split."""

import functools
from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int
from pydantic import Field

from jaxemb.layers.dense import Dense, einsum, small_lookup
from jaxemb.layers.execution import Remat
from jaxemb.layers.lstm import PlainLSTM
from jaxemb.models.architecture import Layers, ModelModule, Params, States
from jaxemb.models.heads.pretraining_heads import context_table
from jaxemb.models.model_config import ModelConfig, Traits, Width
from jaxemb.models.transformer.encoder import EncoderOutput
from jaxemb.models.word2vec import word_level_architecture
from jaxemb.text.characters import END_WORD, NUM_CHARACTERS, PAD, WORD_LENGTH
from jaxemb.text.vocabularies.word_tokens import Spellings

Characters = Int[Array, "... characters"]


class Char2VecConfig(ModelConfig):
    kind: Literal["char2vec"] = "char2vec"
    width: Width = 256
    """Of each LSTM, and of a word's vector."""
    character_width: Width = 64
    word_length: int = Field(32, ge=8, le=WORD_LENGTH)
    """Character ids per word, two of which mark its ends."""

    def traits(self) -> Traits:
        return Traits("char2vec", self.width, 0, static=True)

    def flops_per_token(self, length: int) -> float:
        lstms = 8 * self.width * (self.character_width + self.width)
        return 6 * (self.word_length - 1) * (lstms + 3 * self.width**2)


class Char2Vec(ModelModule):
    """Character ids, from `batch_to_ids`, to a vector for each word. Padding gives zeros."""

    config: Char2VecConfig
    dtype: DTypeLike = jnp.float32
    remat: Remat = False

    def __call__(
        self, character_ids: Characters, *, input_vectors: States | None = None
    ) -> EncoderOutput:
        vectors = self.compose(character_ids)[0] if input_vectors is None else input_vectors
        vectors = vectors * (character_ids[..., :1] > 0)
        return EncoderOutput(vectors, vectors[None])

    @nn.compact
    def compose(self, character_ids: Characters) -> tuple[Array, Float[Array, "... splits"]]:
        """Each word's vector, and the weight of each split. Split i comes after i bytes."""
        config = self.config
        lstm = functools.partial(PlainLSTM, config.width, self.dtype, layout=self.layout)
        dense = functools.partial(Dense, layout=self.layout)
        ids = character_ids.reshape(-1, character_ids.shape[-1])
        shape = NUM_CHARACTERS + 1, config.character_width
        table = self.param("letters", nn.initializers.normal(1), shape)
        letters = small_lookup(table, ids, self.dtype, self.layout)

        # A prefix begins with BEGIN_WORD and a suffix with END_WORD. They share no letter.
        before = ids[:, :-1]
        after = ids[:, 1:]
        prefixes, _ = lstm(name="forward")(letters[:, :-1])
        suffixes, _ = lstm(name="backward")(letters[:, :0:-1], mask=(after != PAD)[:, ::-1])
        both = jnp.concatenate([prefixes, suffixes[:, ::-1]], axis=-1)
        splits = dense(config.width, dtype=self.dtype, name="projection")(both)

        hidden = jnp.tanh(dense(config.width, False, self.dtype, name="attention")(splits))
        logits = dense(1, False, name="score")(hidden)[..., 0]
        is_inside_letter = (after - 1) >> 6 == 0b10  # These are UTF-8's continuation bytes.
        is_split = (before != END_WORD) & (before != PAD) & ~is_inside_letter
        weights = nn.softmax(jnp.where(is_split, logits, -1e30))
        vectors = einsum("ws,wsd->wd", weights, splits.astype(jnp.float32))
        words = character_ids.shape[:-1]
        return vectors.reshape(*words, -1), weights.reshape(*words, -1)

    def layers_at(self, layers: tuple[int, ...], character_ids: Characters, *_: object) -> Layers:
        return jnp.stack([self(character_ids).last] * len(layers))


def _composed(module: nn.Module, params: Params, character_ids: Array) -> tuple[Array, Array]:
    return nn.apply(Char2Vec.compose, module)({"params": params}, character_ids)


CHAR2VEC = word_level_architecture(
    Char2VecConfig,
    Char2Vec,
    heads={"contexts": context_table},
    objective="char2vec",
    input_vectors=lambda *inputs: _composed(*inputs)[0],
    word_tokens=lambda config, _: Spellings(config.word_length),
    token_shape=lambda config: (config.word_length,),
    split_weights=lambda *inputs: _composed(*inputs)[1],
)
