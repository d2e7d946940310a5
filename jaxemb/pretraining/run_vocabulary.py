"""A run's vocabulary: the one that it is given, or one learned from its text."""

from collections.abc import Sequence

from jaxemb.checkpoint import loaded
from jaxemb.checkpoint.stored import StoredModel
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.devices.workers import Workers
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.formats.decoding import read_lines
from jaxemb.models.registry import architecture_of
from jaxemb.pretraining.corpus.new_words import with_added_words
from jaxemb.pretraining.corpus.raw_text import RawText
from jaxemb.pretraining.corpus.translations import PairOptions
from jaxemb.pretraining.corpus.vocabulary_training import Recipe, Sample, train_vocabulary
from jaxemb.pretraining.named_corpora import NamedCorpus
from jaxemb.pretraining.objectives import objective_of
from jaxemb.pretraining.run_config import RunConfig, VocabularyConfig
from jaxemb.storage.paths import locate
from jaxemb.text.vocabularies.vocabulary import Vocabulary, encoding_fingerprint
from jaxemb.text.vocabularies.word_level import WordVocabulary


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
        _check_switches(config, vocabulary, source)
    return vocabulary


def _check_switches(config: RunConfig, vocabulary: Vocabulary, source: str) -> None:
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


def _learn_pieces(config: RunConfig, _start: StoredModel | None, sample: Sample) -> Vocabulary:
    settings = config.vocabulary
    size = dict(config.model)["vocab_size"] if sets_vocab_size(config) else settings.size
    recipe = Recipe(settings.algorithm, size, settings.lowercase, settings.strip_accents)
    return train_vocabulary(sample, recipe).vocabulary


def _given_words(
    config: RunConfig, _start: StoredModel | None, prepared: Vocabulary | None
) -> Vocabulary | None:
    """A bare list of words must be sorted by the corpus's counts. A folder of ours has been."""
    path = config.vocabulary.path
    if config.vocabulary.lowercase or config.vocabulary.strip_accents:
        warn(
            "vocabulary.lowercase and vocabulary.strip_accents are for pieces. This model takes"
            " words as they are written, so change the text itself if you want that."
        )
    is_ours = path and (loaded.find(path) or locate(path).is_dir())
    return read_vocabulary(path) if path and is_ours else prepared


def _learn_words(config: RunConfig, start: StoredModel | None, sample: Sample) -> Vocabulary:
    settings, old, text = config.vocabulary, start.vocabulary if start else None, sample.text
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
    counts, least = sample.count_words(), settings.min_count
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


# By the unit that an architecture reads.
_GIVEN = {"pieces": _given_pieces, "words": _given_words}
_LEARNED = {"pieces": _learn_pieces, "words": _learn_words}


def given_vocabulary(
    config: RunConfig, corpora: Sequence[NamedCorpus], start: StoredModel | None
) -> Vocabulary | None:
    """The vocabulary, if it can be had without reading the text."""
    prepared = next((corpus.prepared.vocabulary for corpus in corpora if corpus.prepared), None)
    unit = architecture_of(config.model).unit
    found = _GIVEN[unit](config, start, prepared)
    if found and found.unit != unit:
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) has {found.unit}, and"
            f" {config.model.traits().name} reads {unit}."
        )
    if found and bool(found.target) != objective_of(config.objective).reads_pairs:
        kinds = ["plain text", "sentence pairs"]
        made_for, needed = kinds[::-1] if found.target else kinds
        raise ConfigError(
            f"The vocabulary (of vocabulary.path, or of a prepared corpus) is for {made_for}, and"
            f" {config.model.traits().name} trains on {needed}. To use just its words, set"
            " vocabulary.path to its vocab.txt, and give the raw text."
        )
    return found and with_added_words(found, config.vocabulary.add)


def learn_vocabulary(
    config: RunConfig, start: StoredModel | None, text: RawText, workers: Workers
) -> Vocabulary:
    sample = Sample(text, workers, config.vocabulary.sample, config.seed)
    learned = _LEARNED[architecture_of(config.model).unit](config, start, sample)
    return with_added_words(learned, config.vocabulary.add)


def sets_vocab_size(config: RunConfig) -> bool:
    return "vocab_size" in config.model.model_fields_set


def with_vocab_size(config: RunConfig, size: int) -> RunConfig:
    """Give the model a row for each piece, unless it has more, or the config fixes the number."""
    if not (rows := config.model.traits().vocab_size):
        return config
    if not sets_vocab_size(config) or (config.init_from and size > rows):
        return config.replace(model=config.model.replace(vocab_size=size))
    if size > rows:
        raise ConfigError(
            f"The vocabulary has {size:,} entries, but model.vocab_size is"
            f" {rows:,}. Raise it, or leave it out."
        )
    return config
