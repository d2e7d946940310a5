"""Fitting a trained model's tables to a new vocabulary, or to more positions."""

from collections.abc import Callable
from typing import cast

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.models.architecture import ModelConfig, Params
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary

_BY_PIECE = (
    "pieces/embedding",
    "next_piece/embedding",
    "masked_word/bias",
    "target_piece/bias",
    "predict/bias",
)


def _changed(
    params: Params, ends: tuple[str, ...], change: Callable[[np.ndarray], np.ndarray]
) -> Params:
    leaves = flatten_dict(params, sep="/")
    changed = {name: change(leaf) if name.endswith(ends) else leaf for name, leaf in leaves.items()}
    return {"heads": {}, **unflatten_dict(changed, sep="/")}


def with_new_pieces(
    params: Params, config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """A new word starts from the mean of the pieces that it used to be, in running text."""
    old, new = cast(Tokenizer, old), cast(Tokenizer, new)
    words = [f" {new.piece(index).strip()}" for index in range(len(old), len(new))]
    sources = [pieces.ids for pieces in old.tokenize(words)]

    def grow(table: np.ndarray) -> np.ndarray:
        rows = np.resize(table, (config.traits().vocab_size or 0, *table.shape[1:]))
        for index, pieces in enumerate(sources, len(old)):
            rows[index] = table[pieces].mean(axis=0)
        return rows

    return _changed(params, _BY_PIECE, grow)


def with_more_positions(params: Params, first: int, count: int) -> Params:
    """The rows from `first` on are repeated, which keeps what they know about neighbours."""

    def grow(table: np.ndarray) -> np.ndarray:
        return np.concatenate([table[:first], np.resize(table[first:], (count, table.shape[1]))])

    return _changed(params, ("positions/embedding",), grow)


def with_new_words(
    params: Params, _config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """Each known word keeps its softmax row. The new ones share what the unknown word had."""
    if "softmax" not in params["heads"]:
        return params
    old, new, softmax = (
        cast(WordVocabulary, old),
        cast(WordVocabulary, new),
        params["heads"]["softmax"],
    )
    markers = len(new.SPECIAL_TOKENS)
    rows = np.array(
        [*range(markers), *(old.ids.get(word, old.UNKNOWN) for word in new.words[markers:])]
    )
    shares = rows == old.UNKNOWN
    bias = softmax["bias"][rows] - np.float32(np.log(shares.sum())) * shares
    carried = {"embedding": softmax["embedding"][rows], "bias": bias}
    return params | {"heads": params["heads"] | {"softmax": carried}}


def with_rows_by_word(
    params: Params, config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """Each marker and known word keeps its rows. A new word starts from the mean of the words'."""
    old, new = cast(WordVocabulary, old), cast(WordVocabulary, new)
    markers = len(old.SPECIAL_TOKENS)
    rows = [*range(markers), *(old.ids.get(word, len(old)) for word in new.words[markers:])]

    def carry_over(table: np.ndarray) -> np.ndarray:
        mean = table[markers : len(old)].mean(axis=0, keepdims=True)
        moved = np.concatenate([table[: len(old)], mean])[rows]
        return np.resize(moved, (config.traits().vocab_size or len(new), *table.shape[1:]))

    return _changed(params, ("words/embedding", "contexts/embedding", "next_word/bias"), carry_over)
