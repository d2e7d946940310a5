"""The table of architectures, and functions that build and initialize any of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxemb.config import OneOf
from jaxemb.errors import ConfigError
from jaxemb.layers.basic import Numbers
from jaxemb.models.architecture import Architecture, Layers, ModelModule, Params
from jaxemb.models.awd_lstm import AWD_LSTM
from jaxemb.models.char2vec import CHAR2VEC
from jaxemb.models.cove import COVE
from jaxemb.models.elmo import ELMO
from jaxemb.models.model_config import ModelConfig
from jaxemb.models.multi_sense import MULTI_SENSE
from jaxemb.models.transformer.encoder import ENCODER
from jaxemb.models.word2vec import WORD2VEC
from jaxemb.models.xlnet import XLNET
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_tokens import WordTokens

ARCHITECTURES: dict[str, Architecture] = {
    "encoder": ENCODER,
    "xlnet": XLNET,
    "elmo": ELMO,
    "awd_lstm": AWD_LSTM,
    "word2vec": WORD2VEC,
    "multi_sense": MULTI_SENSE,
    "char2vec": CHAR2VEC,
    "cove": COVE,
}
DEFAULT_KIND = "encoder"

AnyConfig = Annotated[
    ModelConfig, OneOf("kind", lambda: {kind: a.config for kind, a in ARCHITECTURES.items()})
]


def kind_of(config: ModelConfig) -> str:
    return dict(config)["kind"]


def architecture_of(config: ModelConfig) -> Architecture:
    return ARCHITECTURES[kind_of(config)]


def word_tokens(config: ModelConfig, vocabulary: Vocabulary | None) -> WordTokens:
    """How a word-level model turns words into tokens."""
    make = architecture_of(config).word_tokens
    assert make
    return make(config, vocabulary)


def build_module(config: ModelConfig, dtype: str = "float32") -> ModelModule:
    return architecture_of(config).module(config, dtype=jnp.dtype(dtype))


def layers_at(
    module: nn.Module,
    params: Params,
    layers: Sequence[int],
    tokens: Numbers,
    segment_ids: Numbers,
    type_ids: Numbers | None = None,
    dropout_key: Array | None = None,
) -> Layers:
    """The hidden states of these layers, for any architecture. No key means no dropout."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    deterministic = dropout_key is None
    inputs = tuple(layers), tokens, segment_ids, type_ids, deterministic
    return cast(Array, module.apply({"params": params}, *inputs, method="layers_at", rngs=rngs))


def init_model(config: ModelConfig, key: jax.Array) -> Params:
    tokens = jnp.ones((1, 1, *architecture_of(config).token_shape(config)), jnp.int32)
    segment_ids = jnp.ones((1, 1), jnp.int32)
    layers = (config.traits().depth,)
    module = build_module(config)
    variables = module.init(key, layers, tokens, segment_ids, None, True, method="layers_at")
    return dict(variables["params"])


def init_head(name: str, config: ModelConfig, vocab_size: int, key: jax.Array) -> Params:
    heads = architecture_of(config).heads
    traits = config.traits()
    if name not in heads:
        raise ConfigError(f"The objective needs a {name} head, and {traits.name} has none.")
    module, inputs = heads[name](traits, vocab_size)
    return dict(module.init(key, *inputs)["params"])


def init_params(
    config: ModelConfig, heads: Iterable[str], vocab_size: int, key: jax.Array
) -> Params:
    """The one layout of stored and trained parameters: the model's, and each head's by name."""
    return {
        "model": init_model(config, jax.random.fold_in(key, 0)),
        "heads": {
            name: init_head(name, config, vocab_size, jax.random.fold_in(key, index))
            for index, name in enumerate(heads, 1)
        },
    }


def param_shapes(config: ModelConfig, heads: Iterable[str] = (), vocab_size: int = 1) -> Params:
    """The shapes of `init_params`, found without allocating the arrays."""
    return jax.eval_shape(lambda: init_params(config, heads, vocab_size, jax.random.key(0)))


def count_params(params: object) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
