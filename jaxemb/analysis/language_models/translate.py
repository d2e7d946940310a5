"""Translating with the decoder that a CoVe model was trained with."""

import functools
import math
from typing import Any

import flax.linen as nn
import jax

from jaxemb.batching.packing import Shape, Slot, fill_rows
from jaxemb.batching.special_tokens import Template, add_special_tokens
from jaxemb.devices import sharding
from jaxemb.errors import InputError, ModelError, warn_of
from jaxemb.formats.inputs import Texts, each_text, is_lone
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.models.architecture import Ids, Params
from jaxemb.models.heads.decoder import DECODER_HEADS, Decoder, Sentences, Source, decode
from jaxemb.models.model_config import Traits
from jaxemb.models.registry import layers_at, word_tokens
from jaxemb.text.words import Text

_ROWS = 32
_MIN_LENGTH = 32
_MAX_WORDS = 512


@functools.partial(sharding.jit, static_argnums=(0, 1))
def _translate(
    module: nn.Module, traits: Traits, params: Params, word_ids: Ids, segment_ids: Ids
) -> Sentences:
    states = layers_at(module, params["model"], [traits.depth], word_ids, segment_ids)[0]
    return decode(Decoder(traits), params["heads"], Source(states, segment_ids), 1)


def translate(texts: Texts, model: ModelSource) -> list[Any]:
    """Each sentence's translation, as a list of words. A lone string gives a lone result.

    Decoding is greedy, as for the BLEU that `evaluate` gives.
    """
    loaded = as_model(model)
    stored = loaded.stored
    target = stored.vocabulary and stored.vocabulary.target
    if not target or not stored.params["heads"].keys() >= DECODER_HEADS.keys():
        raise ModelError("This model does not translate. Train one with the preset cove.")
    sentences = [Text.of(text).words for text in each_text(texts)]
    order = sorted(range(len(sentences)), key=lambda number: len(sentences[number]))
    longest = max(map(len, sentences), default=0)
    if longest > _MAX_WORDS:
        raise InputError(
            f"Text {order[-1]} has {longest:,} words, and at most {_MAX_WORDS} are translated at"
            " once. Split it into sentences."
        )
    tokens = word_tokens(stored.config, stored.vocabulary)
    warn_of(tokens.caveats([word for words in sentences for word in words]))
    segments = [add_special_tokens(Template(), tokens.encode(words)) for words in sentences]

    params = jax.device_put(stored.params)
    results: list[list[str]] = [[] for _ in sentences]
    for first in range(0, len(order), _ROWS):
        numbers = order[first : first + _ROWS]
        # Lengths are powers of two, so that few shapes are compiled.
        length = 2 ** math.ceil(math.log2(max(len(sentences[numbers[-1]]), _MIN_LENGTH)))
        slots = [Slot(number, row, start=0) for row, number in enumerate(numbers)]
        word_ids, segment_ids, _ = fill_rows(segments, slots, Shape(_ROWS, length))
        found = _translate(loaded.module, stored.config.traits(), params, word_ids, segment_ids)
        for number, ids, is_word in zip(numbers, *jax.device_get(found), strict=False):
            results[number] = [target.entries[index] for index in ids[is_word > 0]]
    return results[0] if is_lone(texts) else results
