"""Translating with the decoder that a CoVe model was trained with."""

import functools
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxemb.devices import sharding
from jaxemb.errors import InputError, ModelError, warn_of
from jaxemb.formats.inputs import Texts, each_text, is_lone
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.models.architecture import Ids, Params, Traits
from jaxemb.models.heads.decoder import DECODER_HEADS, Sentences, Source, decode, decoder_for
from jaxemb.models.registry import layers_at, word_tokens
from jaxemb.text.words import Text

_ROWS, _LEAST_LENGTH, _MOST_WORDS = 32, 32, 512


@functools.partial(sharding.jit, static_argnums=(0, 1))
def _translate(
    module: nn.Module, traits: Traits, params: Params, word_ids: Ids, segment_ids: Ids
) -> Sentences:
    states = layers_at(module, params["model"], [traits.depth], word_ids, segment_ids)[0]
    return decode(decoder_for(traits), params["heads"], Source(states, segment_ids), 1)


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
    if order and (longest := len(sentences[order[-1]])) > _MOST_WORDS:
        raise InputError(
            f"Text {order[-1]} has {longest:,} words, and at most {_MOST_WORDS} are translated at"
            " once. Split it into sentences."
        )
    tokens, params = word_tokens(stored.config, stored.vocabulary), jax.device_put(stored.params)
    warn_of(tokens.caveats([word for words in sentences for word in words]))

    results: list[list[str]] = [[] for _ in sentences]
    for first in range(0, len(order), _ROWS):
        numbers = order[first : first + _ROWS]
        length = max(1 << (len(sentences[numbers[-1]]) - 1).bit_length(), _LEAST_LENGTH)
        word_ids, segment_ids = np.zeros((2, _ROWS, length), np.int32)
        for row, words in enumerate(sentences[number] for number in numbers):
            word_ids[row, : len(words)], segment_ids[row, : len(words)] = tokens.encode(words), 1
        found = _translate(loaded.module, stored.config.traits(), params, word_ids, segment_ids)
        for number, ids, is_word in zip(numbers, *jax.device_get(found), strict=False):
            results[number] = [target.entries[index] for index in ids[is_word > 0]]
    return results[0] if is_lone(texts) else results
