"""A run's vocabulary: the one that it is given, or one learned from its text."""

import itertools
from collections.abc import Sequence

from jaxemb.checkpoint import loaded
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.devices.workers import Workers
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.formats.decoding import read_lines
from jaxemb.models.registry import architecture_of
from jaxemb.pretraining.corpus.raw_text import RawText
from jaxemb.pretraining.corpus.translations import PairOptions
from jaxemb.pretraining.corpus.vocabulary_training import Sample, count_words, train_vocabulary
from jaxemb.pretraining.named_corpora import NamedCorpus
from jaxemb.pretraining.objectives import OBJECTIVES
from jaxemb.pretraining.run_config import RunConfig, VocabularyConfig
from jaxemb.progress import say
from jaxemb.storage.paths import locate
from jaxemb.text.vocabularies.vocabulary import Vocabulary, encoding_fingerprint
from jaxemb.text.vocabularies.word_level import WordVocabulary

_MAX_NEW_WORDS = 1_000_000


def _given_pieces(
    config: RunConfig, start: StoredModel | None, prepared: Vocabulary | None
) -> Vocabulary | None:
    settings = config.vocabulary
    given = {"init_from": start.vocabulary} if start and start.vocabulary else {}
    given |= {key: read_vocabulary(model) for key, model in config.objective.vocabularies().items()}
    if settings.path:
        switches = settings.lowercase, settings.strip_accents
        given["vocabulary.path"] = read_vocabulary(settings.path, *switches)
    if len(given) > 1 and len(set(map(encoding_fingerprint, given.values()))) > 1:
        raise ConfigError(
            f"{' and '.join(given)} have different vocabularies, and must share one: the same"
            " pieces, with the same rules for letter case, accents and splitting."
        )
    source, vocabulary = next(iter(given.items()), ("data.train", prepared))
    if vocabulary:
        _check_normalization(config, vocabulary, source)
    return vocabulary


def _check_normalization(config: RunConfig, vocabulary: Vocabulary, source: str) -> None:
    """A model or a prepared corpus brings its own tokenizer, which the user may not know."""
    found = {
        "lowercase": vocabulary.normalize("E") == vocabulary.normalize("e"),
        "strip_accents": vocabulary.normalize("é") == vocabulary.normalize("e"),
    }
    for key, value in found.items():
        asked = getattr(config.vocabulary, key)
        if key in config.given("vocabulary") and asked not in (None, value):
            raise ConfigError(
                f"The tokenizer of {source} was made with vocabulary.{key}={str(value).lower()},"
                " and cannot be changed. Leave that setting out, or make one with it from raw text."
            )


def _given_words(config: RunConfig, prepared: Vocabulary | None) -> Vocabulary | None:
    """A bare list of words must be sorted by the corpus's counts. A folder of ours has been."""
    path = config.vocabulary.path
    if config.vocabulary.lowercase or config.vocabulary.strip_accents:
        warn(
            "vocabulary.lowercase and vocabulary.strip_accents are for pieces. This model takes"
            " words as they are written, so change the text itself if you want that."
        )
    is_ours = path and (loaded.find(path) or locate(path).is_dir())
    return read_vocabulary(path) if path and is_ours else prepared


def _learn_words(config: RunConfig, old: Vocabulary | None, sample: Sample) -> Vocabulary:
    settings = config.vocabulary
    text = sample.text
    if not isinstance(text.options, PairOptions):
        return _choose_words(settings, old, sample)
    sources, targets = (
        sample._replace(text=RawText(text.sources, text.options.replace(side=side)))
        for side in (0, 1)
    )
    source = _choose_words(settings, old, sources)
    target = _choose_words(settings.replace(path=None), old and old.target, targets)
    return WordVocabulary(source.words[len(source.SPECIAL_TOKENS) :], target)


def _choose_words(
    settings: VocabularyConfig, old: Vocabulary | None, sample: Sample
) -> WordVocabulary:
    counts = count_words(sample.count_strings(), sample.text.options.pretokenized)
    least = settings.min_count
    if settings.path:
        return WordVocabulary.by_frequency(map(str.strip, read_lines(settings.path)), counts)
    # The words of init_from are kept if there is room.
    kept = {word: counts[word] for word in old.entries} if old else {}
    kept |= {word: count for word, count in counts.items() if count >= least}
    if counts and not kept:
        raise InputError(
            f"No word of data.train occurs {least:,} times: the commonest has"
            f" {max(counts.values()):,} use(s). Give more text, or lower vocabulary.min_count."
        )
    return WordVocabulary.most_frequent(kept, settings.size)


def given_vocabulary(
    config: RunConfig, corpora: Sequence[NamedCorpus], start: StoredModel | None
) -> Vocabulary | None:
    """The vocabulary, if it can be had without reading the text."""
    prepared = next((corpus.prepared.vocabulary for corpus in corpora if corpus.prepared), None)
    unit = architecture_of(config.model).unit
    if unit == "pieces":
        found = _given_pieces(config, start, prepared)
    else:
        found = _given_words(config, prepared)
    if not found:
        return None
    if found.unit != unit:
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) has {found.unit}, and"
            f" {config.model.traits().name} reads {unit}."
        )
    if bool(found.target) != OBJECTIVES[config.objective.name].reads_pairs:
        kinds = ["plain text", "sentence pairs"]
        made_for, needed = kinds[::-1] if found.target else kinds
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) is for {made_for}, and"
            f" {config.model.traits().name} trains on {needed}. To use just its words, set"
            " vocabulary.path to its vocab.txt, and give the raw text."
        )
    return with_added_words(found, config.vocabulary.add)


def learn_vocabulary(
    config: RunConfig, start: StoredModel | None, text: RawText, workers: Workers
) -> Vocabulary:
    settings = config.vocabulary
    sample = Sample(text, workers, settings.sample, config.seed)
    if architecture_of(config.model).unit == "pieces":
        size = dict(config.model)["vocab_size"] if sets_vocab_size(config) else settings.size
        switches = settings.lowercase, settings.strip_accents
        learned = train_vocabulary(sample, settings.algorithm, size, *switches).vocabulary
    else:
        learned = _learn_words(config, start.vocabulary if start else None, sample)
    return with_added_words(learned, settings.add)


def with_added_words(vocabulary: Vocabulary, words: str | Sequence[str] | None) -> Vocabulary:
    """Give a vocabulary a domain's `words`: a list, or a file that has one on each line."""
    if not words:
        return vocabulary
    lines = read_lines(words) if isinstance(words, str) else words
    listed = list(itertools.islice(filter(None, map(str.strip, lines)), _MAX_NEW_WORDS + 1))
    if not 0 < len(listed) <= _MAX_NEW_WORDS:
        raise ConfigError(f"vocabulary.add must have from 1 to {_MAX_NEW_WORDS:,} words.")
    # Two spellings that the tokenizer cannot tell apart, such as "COVID" and "covid", are one.
    distinct = list({vocabulary.normalize(word): word for word in listed}.values())
    new = [word for word in distinct if not vocabulary.has_word(word)]
    extended = vocabulary.with_words(new)
    if failed := [word for word in new if not extended.has_word(word)]:
        raise ConfigError(f"vocabulary.add: {failed[0]!r:.60} cannot be made one piece.")
    say(f"Added {len(new):,} word(s); {len(distinct) - len(new):,} had a piece already.")
    return extended


def sets_vocab_size(config: RunConfig) -> bool:
    return "vocab_size" in config.model.model_fields_set


def with_vocab_size(config: RunConfig, size: int) -> RunConfig:
    """Give the model a row for each piece, unless it has more, or the config fixes the number."""
    rows = config.model.traits().vocab_size
    if not rows:
        return config
    if not sets_vocab_size(config) or (config.init_from and size > rows):
        return config.replace(model=config.model.replace(vocab_size=size))
    if size > rows:
        raise ConfigError(
            f"The vocabulary has {size:,} entries, but model.vocab_size is"
            f" {rows:,}. Raise it, or leave it out."
        )
    return config
