"""Continuing a model: its architecture and its parameters, with new words and more positions."""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.cluster import sharding
from jaxemb.errors import ConfigError, warn
from jaxemb.formats.decoding import read_lines
from jaxemb.models.base import Params
from jaxemb.models.encoder import EncoderConfig
from jaxemb.models.parameters import AnyConfig
from jaxemb.pretraining.settings import RunConfig
from jaxemb.progress import say
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary
from jaxemb.training.settings import Names

_DROPOUTS = ("dropout", "attention_dropout")
_MAX_NEW_WORDS = 1_000_000


def grown(architecture: AnyConfig, config: RunConfig) -> AnyConfig:
    """With a longer table of positions, if the user asks for one. A preset's does not count."""
    asked = dict(config.model).get("num_positions", 0)
    is_longer = asked > dict(architecture).get("num_positions", asked)
    if is_longer and "num_positions" in config.given("model"):
        return architecture.replace(num_positions=asked)
    return architecture


def with_architecture(config: RunConfig, architecture: AnyConfig) -> RunConfig:
    """The config for continuing a model: its architecture, with the config's own dropout."""
    if architecture.kind != config.model.kind:
        raise ConfigError(
            f"init_from names an {architecture.kind} model, and the config is for an"
            f" {config.model.kind} model. Start from a preset of the same kind."
        )
    dropouts = {name: value for name, value in config.model if name in _DROPOUTS}
    return config.replace(model=architecture.replace(**dropouts))


def warn_of_ignored_keys(asked: RunConfig, model: AnyConfig) -> None:
    wanted, actual = dict(asked.model), dict(model)
    if ignored := [key for key in sorted(asked.given("model")) if wanted[key] != actual[key]]:
        kept = ", ".join(f"model.{key} stays {actual[key]}" for key in ignored)
        warn(f"The architecture comes from init_from, so {kept}.")


def with_new_words(vocabulary: Vocabulary, words: Names | None) -> Vocabulary:
    """`words` is a list, or the name of a file that has one on each line."""
    if not words:
        return vocabulary
    if not isinstance(vocabulary, Tokenizer):
        raise ConfigError("vocabulary.add is for encoders. ELMo takes new words from the corpus.")
    lines = read_lines(words) if isinstance(words, str) else words
    listed = list(itertools.islice(filter(None, map(str.strip, lines)), _MAX_NEW_WORDS + 1))
    if not 0 < len(listed) <= _MAX_NEW_WORDS:
        raise ConfigError(f"vocabulary.add must have from 1 to {_MAX_NEW_WORDS:,} words.")
    # Two spellings that the tokenizer cannot tell apart, such as "COVID" and "covid", are one.
    distinct = list({vocabulary.normalize(word): word for word in listed}.values())
    new = [word for word in distinct if not _is_one_piece(vocabulary, word)]
    extended = vocabulary.with_words(new)
    if failed := [word for word in new if not _is_one_piece(extended, word)]:
        raise ConfigError(f"vocabulary.add: {failed[0]!r:.60} cannot be made one piece.")
    say(f"Added {len(new):,} word(s); {len(distinct) - len(new):,} had a piece already.")
    return extended


def _pieces_of(tokenizer: Tokenizer, word: str) -> np.ndarray:
    """As in running text, after a space."""
    return tokenizer.tokenize([f" {word.strip()}"])[0].ids


def _is_one_piece(tokenizer: Tokenizer, word: str) -> bool:
    pieces = _pieces_of(tokenizer, word)
    return len(pieces) == 1 and pieces[0] not in tokenizer.control_ids


def continue_from(
    fresh: Params, start: StoredModel, model: AnyConfig, vocabulary: Vocabulary
) -> tuple[Params, list[str]]:
    """Fresh parameters with those of `start` in their place, and the heads that stay fresh."""
    heads = {name: head for name, head in start.params["heads"].items() if name in fresh["heads"]}
    old = {"model": start.params["model"], "heads": heads}
    if isinstance(model, EncoderConfig):
        old = _grow_encoder(old, start, model, vocabulary)
    elif "softmax" in heads:
        assert isinstance(start.vocabulary, WordVocabulary)
        assert isinstance(vocabulary, WordVocabulary)
        heads["softmax"] = _carry_over_words(heads["softmax"], start.vocabulary, vocabulary)
    # A head made for other settings, such as a generator of another size, starts afresh.
    shapes = functools.partial(jax.tree.map, np.shape)
    kept = {
        name: sharding.place_like(head, fresh["heads"][name])
        for name, head in old["heads"].items()
        if shapes(head) == shapes(fresh["heads"][name])
    }
    params = {"model": sharding.place_like(old["model"], fresh["model"])}
    return params | {"heads": fresh["heads"] | kept}, sorted(fresh["heads"].keys() - kept.keys())


def _grow_encoder(
    params: Params, start: StoredModel, model: EncoderConfig, new: Vocabulary
) -> Params:
    old = start.vocabulary
    assert isinstance(old, Tokenizer) and isinstance(new, Tokenizer)
    sources = [_pieces_of(old, new.piece(index)) for index in range(len(old), len(new))]

    def by_piece(table: np.ndarray) -> np.ndarray:
        """A new word starts from the mean of the pieces that it used to be."""
        rows = np.resize(table, (model.vocab_size, *table.shape[1:]))
        for index, pieces in enumerate(sources, len(old)):
            rows[index] = table[pieces].mean(axis=0)
        return rows

    def by_position(table: np.ndarray) -> np.ndarray:
        """Repeating the table keeps what it has learned about neighbours, as Longformer found."""
        first = model.position_offset
        repeated = np.resize(table[first:], (model.max_length, table.shape[1]))
        return np.concatenate([table[:first], repeated])

    def grow(path: Any, leaf: np.ndarray) -> np.ndarray:
        match [key.key for key in path[-2:]]:
            case ["pieces", "embedding"] | ["masked_word" | "predict", "bias"]:
                return by_piece(leaf)
            case ["positions", "embedding"]:
                return by_position(leaf)
        return leaf

    return jax.tree.map_with_path(grow, params)


def _carry_over_words(softmax: Params, old: WordVocabulary, new: WordVocabulary) -> Params:
    """Each known word keeps its row. The new ones share what the unknown word had."""
    markers = len(new.MARKERS)
    rows = np.array(
        [*range(markers), *(old.ids.get(word, old.UNKNOWN) for word in new.words[markers:])]
    )
    shares = rows == old.UNKNOWN
    bias = softmax["bias"][rows] - np.float32(np.log(shares.sum())) * shares
    return {"embedding": softmax["embedding"][rows], "bias": bias}
