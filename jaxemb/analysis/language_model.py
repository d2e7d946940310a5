"""What a language model expects: a masked word, and how surprising each word of a text is."""

import functools
import re
from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxemb.analysis.uses import check_positive
from jaxemb.cluster import sharding
from jaxemb.errors import InputError, ModelError
from jaxemb.formats.results import Table
from jaxemb.inference.model import Input, Model, ModelSource, as_model
from jaxemb.inference.windows import make_windows
from jaxemb.models.base import Params
from jaxemb.models.heads import MaskedWordHead, WordSoftmax, output_table, piece_table, tied_logits
from jaxemb.models.registry import architecture_of, layers_at
from jaxemb.text.alignment import align
from jaxemb.text.characters import batch_to_ids, spell_markers
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.word_vocabulary import WordVocabulary
from jaxemb.text.words import Text

_MASK = re.compile(r"\s*(?:\[MASK\]|<mask>)")  # the piece that fills it brings its own space
_ROWS_AT_ONCE = 64


@functools.partial(sharding.jit, static_argnums=(0, 2))
def _apply(module: nn.Module, params: Params, layer: int, *ids: jax.Array) -> jax.Array:
    return layers_at(module, params, [layer], *ids)[0, 0]


def _top_layer(model: Model, ids: np.ndarray) -> np.ndarray:
    """For one sequence, padded to a power of two so that few shapes are compiled."""
    padding = max(32, 1 << (len(ids) - 1).bit_length()) - len(ids)
    padded = np.pad(ids, [(0, padding), *[(0, 0)] * (ids.ndim - 1)])
    segment_ids = np.pad(np.ones(len(ids), np.int32), (0, padding))
    top = model.num_layers - 1
    states = _apply(model.module, model.params, top, padded[None], segment_ids[None])
    return np.asarray(states)[: len(ids)]


def fill_mask(text: str, model: ModelSource, *, top: int = 5) -> Table:
    """The likeliest pieces for each [MASK] or <mask> in a text."""
    check_positive(top=top)
    if not isinstance(text, str) or len(parts := _MASK.split(text)) == 1:
        raise InputError("Write [MASK] in the text, in the place of the word to guess.")
    loaded = as_model(model)
    traits, tokenizer = loaded.config.traits(), cast(Tokenizer, loaded._stored.vocabulary)
    heads = loaded._stored.params["heads"]
    if "masked_word" not in heads:
        raise ModelError("This model has no masked-word head. Try google-bert/bert-base-uncased.")
    ids, places = [tokenizer.start], []
    for pieces in tokenizer.tokenize(parts):
        ids += [*pieces.ids, tokenizer.mask]
        places.append(len(ids) - 1)
    ids[places.pop()] = tokenizer.end
    if len(ids) > traits.max_length:
        raise InputError(f"The text has {len(ids):,} pieces, past {traits.max_length}.")
    states = _top_layer(loaded, np.array(ids, np.int32))[places]
    table = piece_table({"model": loaded.params})
    logits = MaskedWordHead(traits.head_style).apply(
        {"params": heads["masked_word"]}, states, table
    )
    chances = np.asarray(jax.nn.softmax(jnp.asarray(logits)))[:, : len(tokenizer)]
    return Table(
        {"mask": number, "word": tokenizer.spelling(index), "score": float(row[index])}
        for number, row in enumerate(chances)
        for index in np.argsort(-row)[:top].tolist()
    )


def surprisal(text: Input, model: ModelSource) -> Table:
    """Each word's surprisal in bits, given the words before it. ELMo also reads backwards."""
    loaded, given = as_model(model), Text.of(text)
    if "softmax" in loaded._stored.params["heads"]:
        columns = _word_surprisals(loaded, given.words)
    elif (traits := loaded.config.traits()).causal:
        if not traits.tied_output and "next_piece" not in loaded._stored.params["heads"]:
            raise ModelError("This model's output table is not tied, and its files lack it.")
        columns = {"bits": _piece_surprisals(loaded, given)}
    else:
        raise ModelError(
            "Surprisal needs GPT-2, or an ELMo that has its softmax, as one trained here does."
        )
    return Table(
        {"word": word, **{name: column[index].item() for name, column in columns.items()}}
        for index, word in enumerate(given.words)
    )


def _bits(
    logits_of: Callable[..., jax.Array], states: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    bits = np.zeros(len(targets))
    for start in range(0, len(targets), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        padded = np.resize(states[rows], (_ROWS_AT_ONCE, states.shape[1]))
        logs = np.asarray(jax.nn.log_softmax(logits_of(padded)))
        bits[rows] = -logs[np.arange(len(targets[rows])), targets[rows]] / np.log(2)
    return bits


def _piece_surprisals(model: Model, text: Text) -> np.ndarray:
    traits, tokenizer = model.config.traits(), cast(Tokenizer, model._stored.vocabulary)
    pieces, words, _ = align([text.spans], tokenizer.tokenize([text.string]), tokenizer.unknown)[0]
    inputs = np.array([tokenizer.opening, *pieces.ids[:-1]], np.int32)
    table = jnp.asarray(output_table(model._stored.params | {"model": model.params}))
    states = [
        _top_layer(model, inputs[seen])[kept.start - seen.start : kept.stop - seen.start]
        for seen, kept in make_windows(len(inputs), traits.max_length, words[:, 0], True)
    ]
    bits = _bits(lambda x: tied_logits(x, table, np.float32), np.vstack(states), pieces.ids)
    # A word takes every piece since the last word's, so the words add up to the whole.
    return np.diff(np.cumsum(bits)[words[:, 1] - 1], prepend=0)


def _word_surprisals(model: Model, words: list[str]) -> dict[str, np.ndarray]:
    vocabulary, width = cast(WordVocabulary, model._stored.vocabulary), model.dim // 2
    (length,) = architecture_of(model.config).token_shape(model.config)
    begin, end = spell_markers(length)
    warm_up = [begin, *batch_to_ids([model._warm_up], length)[0], end] if model._warm_up else []
    ids = np.array([*warm_up, begin, *batch_to_ids([words], length)[0], end, *warm_up])
    states = _top_layer(model, ids)[len(warm_up) : len(ids) - len(warm_up)]
    targets = np.array([vocabulary.ids.get(word, vocabulary.UNKNOWN) for word in words], np.int32)
    weights = jax.device_put(model._stored.params["heads"]["softmax"])
    softmax = WordSoftmax(len(vocabulary), width).bind({"params": weights})
    return {
        "bits": _bits(softmax, states[:-2, :width], targets),
        "backward_bits": _bits(softmax, states[2:, width:], targets),
        "known": targets != vocabulary.UNKNOWN,
    }
