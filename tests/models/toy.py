"""An architecture that jaxemb does not have, written as docs/development.md says to."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxemb.models.architecture import Architecture, ModelModule
from jaxemb.models.growing import with_new_pieces
from jaxemb.models.heads.pretraining_heads import PIECE_HEADS
from jaxemb.models.model_config import ModelConfig, Traits
from jaxemb.models.transformer.encoder import EncoderOutput


class MixerConfig(ModelConfig):
    kind: Literal["mixer"] = "mixer"
    vocab_size: int = 1000
    width: int = 16
    num_layers: int = 2

    def traits(self):
        return Traits("mixer", self.width, self.num_layers, 64, vocab_size=self.vocab_size)


class Embeddings(nn.Module):
    config: MixerConfig

    @nn.compact
    def __call__(self, piece_ids):
        return nn.Embed(self.config.vocab_size, self.config.width, name="pieces")(piece_ids)


class Mixer(ModelModule):
    """Each layer joins a piece with the mean of its segment."""

    config: MixerConfig
    dtype: DTypeLike = jnp.float32
    remat: bool = False

    def __call__(self, piece_ids, segment_ids, type_ids):
        everything = tuple(range(self.config.num_layers + 1))
        layers = self.layers_at(everything, piece_ids, segment_ids, type_ids, True)
        return EncoderOutput(layers[-1], layers)

    @nn.compact
    def layers_at(self, layers, piece_ids, segment_ids, type_ids, deterministic):
        together = segment_ids[:, :, None] == segment_ids[:, None, :]
        found = [Embeddings(self.config, name="embeddings")(piece_ids)]
        for _ in range(self.config.num_layers):
            mean = together / together.sum(axis=-1, keepdims=True) @ found[-1]
            joined = jnp.concatenate([found[-1], mean], axis=-1)
            found.append(found[-1] + jnp.tanh(nn.Dense(self.config.width)(joined)))
        return jnp.stack([found[layer] for layer in layers])


MIXER = Architecture(
    MixerConfig,
    Mixer,
    unit="pieces",
    heads=PIECE_HEADS,
    objective="masked_lm",
    adapt=with_new_pieces,
)
