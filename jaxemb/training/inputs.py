"""What a run starts from: its corpora, its vocabulary, and any model that it continues."""

import functools
from pathlib import Path

import jax
import numpy as np

from jaxemb import sharding
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.checkpoint.vocabulary import read_vocabulary
from jaxemb.data.corpus import Corpus, is_prepared
from jaxemb.data.prepare import (
    check_sources,
    count_strings,
    count_words,
    describe_sources,
    prepare_corpus,
)
from jaxemb.data.vocabularies import Recipe, train_vocabulary
from jaxemb.errors import ConfigError, InputError
from jaxemb.formats.decoding import read_lines
from jaxemb.formats.sources import find_sources
from jaxemb.models.base import Params
from jaxemb.models.elmo import ElmoConfig
from jaxemb.models.parameters import AnyConfig
from jaxemb.text.subwords import Tokenizer
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary, fingerprint
from jaxemb.training.settings import DistillationConfig, RunConfig

_DROPOUTS = ("dropout", "attention_dropout")


class Split:
    """The text that `data.train` or `data.eval` names: raw sources, or a prepared corpus."""

    def __init__(self, config: RunConfig, name: str):
        self.key, self.options = f"data.{name}", config.data.options
        given = getattr(config.data, name)
        if not given:
            raise ConfigError(f"There is no text to read. Set {self.key}=FILE.")
        self._names = [given] if isinstance(given, str) else list(given)
        folder = Path(self._names[0]).expanduser()
        if len(self._names) > 1 and any(map(is_prepared, self._names)):
            raise ConfigError(f"{self.key}: a prepared corpus cannot be listed with other sources.")
        self.prepared = Corpus(folder) if is_prepared(str(folder)) else None

    def sources(self) -> list[str]:
        return find_sources(self._names)

    def check(self) -> None:
        if not self.prepared:
            check_sources(self.sources(), self.options)

    def prepare(self, vocabulary: Vocabulary, folder: Path) -> None:
        if not self.prepared and not is_prepared(str(folder)):
            prepare_corpus(self.sources(), self.options, vocabulary, folder)

    def open(self, vocabulary: Vocabulary, folder: Path) -> Corpus:
        corpus = self.prepared or Corpus(folder)
        if fingerprint(corpus.vocabulary) != fingerprint(vocabulary):
            raise ConfigError(
                f"{self.key}: {corpus.folder} was prepared with a different vocabulary."
            )
        if not self.prepared and self._has_changed(corpus):
            raise ConfigError(
                f"The files of {self.key} have changed since the run began. Put them back, or"
                " start a run in another folder with init_from set to this one."
            )
        return corpus

    def _has_changed(self, corpus: Corpus) -> bool:
        try:
            return describe_sources(self.sources()) != corpus.origin["sources"]
        except InputError:  # once prepared, the text itself need not be kept
            return False


def choose_vocabulary(config: RunConfig, train: Split, start: StoredModel | None) -> Vocabulary:
    is_elmo = isinstance(config.model, ElmoConfig)
    vocabulary = (_words if is_elmo else _subwords)(config, train, start)
    if is_elmo != isinstance(vocabulary, WordVocabulary):
        found = "pieces, and ELMo predicts words" if is_elmo else "ELMo's words, not pieces"
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) has {found}."
        )
    return vocabulary


def _subwords(config: RunConfig, train: Split, start: StoredModel | None) -> Vocabulary:
    settings, given = config.vocabulary, {}
    if start and start.vocabulary:
        given["init_from"] = start.vocabulary
    if isinstance(config.objective, DistillationConfig):
        given["objective.teacher"] = read_vocabulary(config.objective.teacher)
    if settings.path:
        switches = settings.lowercase, settings.strip_accents
        given["vocabulary.path"] = read_vocabulary(settings.path, *switches)
    if len(set(map(fingerprint, given.values()))) > 1:
        raise ConfigError(f"{' and '.join(given)} have different vocabularies, and must share one.")
    if given:
        return next(iter(given.values()))
    if train.prepared:
        return train.prepared.vocabulary
    size = dict(config.model)["vocab_size"] if sets_vocab_size(config) else settings.size
    recipe = Recipe(settings.algorithm, size, settings.lowercase, settings.strip_accents)
    return train_vocabulary(train.sources(), train.options, recipe).vocabulary


def _words(config: RunConfig, train: Split, start: StoredModel | None) -> Vocabulary:
    if train.prepared:
        return train.prepared.vocabulary
    path = Path(config.vocabulary.path or "").expanduser()
    if config.vocabulary.path and path.is_dir():  # one of ours, and so sorted already
        return read_vocabulary(str(path))
    counts = count_words(count_strings(train.sources(), train.options), train.options.pretokenized)
    if config.vocabulary.path:
        return WordVocabulary.by_frequency(map(str.strip, read_lines(path)), counts)
    if start and isinstance(start.vocabulary, WordVocabulary):
        counts.update(dict.fromkeys(start.vocabulary.words, 0))  # kept if there is room
    return WordVocabulary.most_frequent(counts, config.vocabulary.size)


def sets_vocab_size(config: RunConfig) -> bool:
    return "vocab_size" in config.model.model_fields_set


def with_architecture(config: RunConfig, architecture: AnyConfig) -> RunConfig:
    """The config for continuing a model: its architecture, with the config's own dropout."""
    if architecture.kind != config.model.kind:
        raise ConfigError(
            f"init_from names an {architecture.kind} model, and the config is for an"
            f" {config.model.kind} model. Start from a preset of the same kind."
        )
    dropouts = {name: value for name, value in config.model if name in _DROPOUTS}
    return config.replace(model=architecture.replace(**dropouts))


def with_vocab_size(config: RunConfig, size: int) -> RunConfig:
    """Give an encoder a row for each piece, unless the config asks for more."""
    if isinstance(config.model, ElmoConfig):
        return config
    if not sets_vocab_size(config):
        return config.replace(model=config.model.replace(vocab_size=size))
    if size > config.model.vocab_size:
        raise ConfigError(
            f"The vocabulary has {size:,} entries, but model.vocab_size is"
            f" {config.model.vocab_size:,}. Raise it, or leave it out."
        )
    return config


def continue_from(fresh: Params, start: StoredModel, vocabulary: Vocabulary) -> Params:
    """Fresh parameters, with those that `start` has put in their place."""
    heads = {name: head for name, head in start.params["heads"].items() if name in fresh["heads"]}
    if "softmax" in heads:
        assert isinstance(start.vocabulary, WordVocabulary) and not isinstance(
            vocabulary, Tokenizer
        )
        heads["softmax"] = _carry_over_words(heads["softmax"], start.vocabulary, vocabulary)
    # A head made for other settings, such as a generator of another size, starts afresh.
    shapes = functools.partial(jax.tree.map, np.shape)
    heads = {
        name: head for name, head in heads.items() if shapes(head) == shapes(fresh["heads"][name])
    }
    put = sharding.place_like
    return {
        "model": put(start.params["model"], fresh["model"]),
        "heads": fresh["heads"] | put(heads, {name: fresh["heads"][name] for name in heads}),
    }


def _carry_over_words(softmax: Params, old: WordVocabulary, new: WordVocabulary) -> Params:
    """Each known word keeps its row. The new ones share what the unknown word had."""
    markers = len(new.MARKERS)
    rows = np.array(
        [*range(markers), *(old.ids.get(word, old.UNKNOWN) for word in new.words[markers:])]
    )
    shares = rows == old.UNKNOWN
    bias = softmax["bias"][rows] - np.float32(np.log(shares.sum())) * shares
    return {"embedding": softmax["embedding"][rows], "bias": bias}
