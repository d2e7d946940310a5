"""A run's vocabulary: the one that it is given, or one learned from its text."""

from collections.abc import Sequence

from jaxemb.checkpoint.stored import StoredModel
from jaxemb.checkpoint.vocabulary import read_vocabulary
from jaxemb.cluster.workers import Workers
from jaxemb.data.lines import RawText
from jaxemb.data.vocabularies import Recipe, Sample, train_vocabulary
from jaxemb.errors import ConfigError
from jaxemb.formats.decoding import read_lines
from jaxemb.models.elmo import ElmoConfig
from jaxemb.pretraining.adapting import with_new_words
from jaxemb.pretraining.corpora import NamedCorpus
from jaxemb.pretraining.settings import DistillationConfig, RunConfig
from jaxemb.storage.paths import locate
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary, fingerprint


def given_vocabulary(
    config: RunConfig, corpora: Sequence[NamedCorpus], start: StoredModel | None
) -> Vocabulary | None:
    """The vocabulary, if it can be had without reading the text."""
    prepared = next((corpus.prepared.vocabulary for corpus in corpora if corpus.prepared), None)
    is_elmo, path = isinstance(config.model, ElmoConfig), config.vocabulary.path
    if is_elmo:  # a folder is one of ours, and so sorted already
        found = prepared or (read_vocabulary(path) if path and locate(path).is_dir() else None)
    else:
        found = _given_pieces(config, start) or prepared
    if found and is_elmo != isinstance(found, WordVocabulary):
        has = "pieces, and ELMo predicts words" if is_elmo else "ELMo's words, not pieces"
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) has {has}."
        )
    return found and with_new_words(found, config.vocabulary.add)


def _given_pieces(config: RunConfig, start: StoredModel | None) -> Vocabulary | None:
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
    return next(iter(given.values()), None)


def learn_vocabulary(
    config: RunConfig, start: StoredModel | None, text: RawText, workers: Workers
) -> Vocabulary:
    settings = config.vocabulary
    sample = Sample(text, workers, settings.sample, config.seed)
    if isinstance(config.model, ElmoConfig):
        return with_new_words(_learn_words(config, start, sample), settings.add)
    size = config.model.vocab_size if sets_vocab_size(config) else settings.size
    recipe = Recipe(settings.algorithm, size, settings.lowercase, settings.strip_accents)
    return with_new_words(train_vocabulary(sample, recipe).vocabulary, settings.add)


def _learn_words(config: RunConfig, start: StoredModel | None, sample: Sample) -> WordVocabulary:
    counts = sample.count_words()
    if path := config.vocabulary.path:
        return WordVocabulary.by_frequency(map(str.strip, read_lines(path)), counts)
    if start and isinstance(start.vocabulary, WordVocabulary):
        counts.update(dict.fromkeys(start.vocabulary.words, 0))  # kept if there is room
    return WordVocabulary.most_frequent(counts, config.vocabulary.size)


def sets_vocab_size(config: RunConfig) -> bool:
    return "vocab_size" in config.model.model_fields_set


def with_vocab_size(config: RunConfig, size: int) -> RunConfig:
    """Give an encoder a row for each piece, unless it has more, or the config fixes the number."""
    if isinstance(config.model, ElmoConfig):
        return config
    if not sets_vocab_size(config) or (config.init_from and size > config.model.vocab_size):
        return config.replace(model=config.model.replace(vocab_size=size))
    if size > config.model.vocab_size:
        raise ConfigError(
            f"The vocabulary has {size:,} entries, but model.vocab_size is"
            f" {config.model.vocab_size:,}. Raise it, or leave it out."
        )
    return config
