"""Resizing a trained model's embedding tables for a new vocabulary, or for more positions."""

from collections.abc import Callable

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxemb.models.architecture import Params
from jaxemb.models.model_config import ModelConfig
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary

_TABLES_BY_PIECE = (
    "pieces/embedding",
    "next_piece/embedding",
    "masked_word/bias",
    "target_piece/bias",
    "predict/bias",
)


def _resize(
    params: Params, suffixes: tuple[str, ...], resize: Callable[[np.ndarray], np.ndarray]
) -> Params:
    """Apply `resize` to each array whose path ends with one of the suffixes."""
    leaves = flatten_dict(params, sep="/")
    leaves |= {path: resize(leaf) for path, leaf in leaves.items() if path.endswith(suffixes)}
    return {"heads": {}, **unflatten_dict(leaves, sep="/")}


def with_new_pieces(
    params: Params, config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """An added word starts from the mean of the subwords that the old tokenizer split it into."""
    assert isinstance(old, Tokenizer) and isinstance(new, Tokenizer)
    words = [f" {new.piece(index).strip()}" for index in range(len(old), len(new))]
    old_ids = [pieces.ids for pieces in old.tokenize(words)]

    def grow(table: np.ndarray) -> np.ndarray:
        rows = np.resize(table, (config.traits().vocab_size or 0, *table.shape[1:]))
        for index, ids in enumerate(old_ids, len(old)):
            rows[index] = table[ids].mean(axis=0)
        return rows

    return _resize(params, _TABLES_BY_PIECE, grow)


def with_more_positions(params: Params, first: int, count: int) -> Params:
    """The rows from `first` on are repeated, which keeps what they know about neighbours."""

    def grow(table: np.ndarray) -> np.ndarray:
        return np.concatenate([table[:first], np.resize(table[first:], (count, table.shape[1]))])

    return _resize(params, ("positions/embedding",), grow)


def _old_ids(old: WordVocabulary, new: WordVocabulary, missing: int) -> list[int]:
    """For each entry of the new vocabulary, its id in the old one, or else `missing`."""
    num_special = len(new.SPECIAL_TOKENS)
    return [*range(num_special), *(old.ids.get(word, missing) for word in new.words[num_special:])]


def with_new_words(
    params: Params, _config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """Each known word keeps its softmax row. New words share the unknown word's probability."""
    if "softmax" not in params["heads"]:
        return params
    assert isinstance(old, WordVocabulary) and isinstance(new, WordVocabulary)
    rows = np.array(_old_ids(old, new, missing=old.UNKNOWN))
    is_unknown = rows == old.UNKNOWN
    softmax = params["heads"]["softmax"]
    bias = softmax["bias"][rows]
    bias = np.where(is_unknown, bias - np.float32(np.log(is_unknown.sum())), bias)
    carried = {"embedding": softmax["embedding"][rows], "bias": bias}
    return params | {"heads": params["heads"] | {"softmax": carried}}


def with_rows_by_word(
    params: Params, config: ModelConfig, old: Vocabulary | None, new: Vocabulary
) -> Params:
    """Special tokens and known words keep their rows. A new word starts from the mean word."""
    assert isinstance(old, WordVocabulary) and isinstance(new, WordVocabulary)
    rows = _old_ids(old, new, missing=len(old))  # the row at which the mean is appended

    def carry_over(table: np.ndarray) -> np.ndarray:
        mean = table[len(old.SPECIAL_TOKENS) : len(old)].mean(axis=0, keepdims=True)
        moved = np.concatenate([table[: len(old)], mean])[rows]
        return np.resize(moved, (config.traits().vocab_size or len(new), *table.shape[1:]))

    return _resize(params, ("words/embedding", "contexts/embedding", "next_word/bias"), carry_over)
