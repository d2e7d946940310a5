"""Fresh parameters for any model and head, and their shapes without the cost of making them."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from pydantic import Field

from jaxemb.models.base import Params
from jaxemb.models.elmo import Elmo, ElmoConfig
from jaxemb.models.encoder import Encoder, EncoderConfig
from jaxemb.models.heads import (
    MaskedWordHead,
    PairHead,
    Pooler,
    ReplacedHead,
    SpanBoundaryHead,
    WordSoftmax,
)

AnyConfig = Annotated[EncoderConfig | ElmoConfig, Field(discriminator="kind")]


def build_module(config: AnyConfig, **options: Any) -> Any:
    return Elmo(config, **options) if isinstance(config, ElmoConfig) else Encoder(config, **options)


def init_model(config: AnyConfig, key: jax.Array) -> Params:
    shape = (1, 1, config.word_length) if isinstance(config, ElmoConfig) else (1, 1)
    return build_module(config).init(key, jnp.ones(shape, jnp.int32))["params"]


def init_head(name: str, config: AnyConfig, vocab_size: int, key: jax.Array) -> Params:
    states = jnp.zeros((1, 1, config.width))
    heads: dict[str, tuple[nn.Module, tuple[Any, ...]]]
    if isinstance(config, ElmoConfig):
        heads = {"softmax": (WordSoftmax(vocab_size, config.width), (states,))}
    else:
        table = jnp.zeros((config.vocab_size, config.table_width))
        flanks, offsets = jnp.tile(states, 2), jnp.zeros((1, 1), jnp.int32)
        heads = {
            "pooler": (Pooler(), (states,)),
            "pair": (PairHead(), (states[0],)),
            "masked_word": (MaskedWordHead(config), (states, table)),
            "span_boundary": (SpanBoundaryHead(config), (flanks, offsets, table)),
            "replaced": (ReplacedHead(config), (states,)),
        }
    module, inputs = heads[name]
    return dict(module.init(key, *inputs)["params"])


def init_params(config: AnyConfig, heads: Iterable[str], vocab_size: int, key: jax.Array) -> Params:
    """The one layout of stored and trained parameters: the model's, and each head's by name."""
    return {
        "model": init_model(config, jax.random.fold_in(key, 0)),
        "heads": {
            name: init_head(name, config, vocab_size, jax.random.fold_in(key, index))
            for index, name in enumerate(heads, 1)
        },
    }


def param_shapes(config: AnyConfig, heads: Iterable[str] = (), vocab_size: int = 1) -> Params:
    return jax.eval_shape(lambda: init_params(config, heads, vocab_size, jax.random.key(0)))


def count_params(params: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(params))
