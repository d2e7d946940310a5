"""The corpora that a run's `data` keys name."""

import functools

from etils import epath

from jaxemb.checkpoint.migrations import Legacy
from jaxemb.errors import ConfigError, InputError, warn
from jaxemb.formats.decoding import read_errors
from jaxemb.formats.readers.tfds import PREFIX
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, RawText
from jaxemb.pretraining.corpus.token_shards import (
    FORMAT_VERSION,
    MANIFEST,
    WHOLE_DOCUMENTS_SINCE,
    Corpus,
)
from jaxemb.pretraining.corpus.tokenizing import prepare_corpus
from jaxemb.pretraining.run_config import RunConfig
from jaxemb.storage.cache import hash_json
from jaxemb.storage.paths import locate
from jaxemb.storage.resumable import UNFINISHED, check_finished
from jaxemb.text.tokenizers import Tokenizer
from jaxemb.text.vocabularies.vocabulary import Vocabulary, encoding_fingerprint, fingerprint
from jaxemb.training.job_config import Names


class NamedCorpus:
    """A prepared corpus, or raw text that is to be prepared in a `subfolder` of a run's corpora."""

    def __init__(self, key: str, subfolder: str, names: Names, options: CorpusOptions):
        self.key = key
        self.subfolder = subfolder
        self._options = options
        self.names = _listed(names)
        if not self.names:
            raise ConfigError(f"There is no text to read. Set {key}=FILE.")
        prepared = list(filter(_names_prepared_corpus, self.names))
        if prepared and len(self.names) > 1:
            raise ConfigError(
                f"{key}: a prepared corpus cannot be listed with other sources. Give each held-out"
                " set a name, as in data.eval.news=FOLDER."
            )
        self.prepared = Corpus(prepared[0]) if prepared else None

    @functools.cached_property
    def text(self) -> RawText:
        return RawText(self._options.find(self.names), self._options)

    def check(self) -> None:
        if not self.prepared:
            with self.text.workers() as workers:
                self.text.check(workers)

    def stamp(self, vocabulary: Vocabulary) -> list[str]:
        """Hashes of what the tokens depend on: how the text is read, and its files."""
        options = self._options.model_dump(exclude={"skip_bad_rows"})
        method = [FORMAT_VERSION, encoding_fingerprint(vocabulary), options]
        return [hash_json(method), hash_json(self.text.groups)]

    def is_outdated(self, parent: epath.Path) -> bool:
        """Whether the run has prepared it from files of other names or sizes."""
        folder = parent / self.subfolder
        return _is_finished(folder) and self._has_changed(Corpus(folder))

    def prepare(self, vocabulary: Vocabulary, parent: epath.Path, legacy: Legacy) -> None:
        folder = parent / self.subfolder
        if not self.prepared and not _is_finished(folder):
            with self.text.workers() as workers:
                version = 2 if legacy.stripped_sentences else FORMAT_VERSION
                prepare_corpus(self.text, vocabulary, folder, workers, version)

    def open(self, vocabulary: Vocabulary, parent: epath.Path, legacy: Legacy) -> Corpus:
        corpus = self.prepared or Corpus(parent / self.subfolder)
        if fingerprint(corpus.vocabulary) != fingerprint(vocabulary):
            raise ConfigError(
                f"{self.key}: {corpus.folder} was prepared with a different vocabulary."
            )
        if self.prepared and not legacy.unchecked_tokenizer:
            self._check_tokenizer(corpus, vocabulary)
        if not self.prepared and self._has_changed(corpus):
            raise ConfigError(
                f"The files of {self.key} have changed since the run began. Put them back, or"
                " start a run in another folder with init_from set to this one."
            )
        return corpus

    def _check_tokenizer(self, corpus: Corpus, vocabulary: Vocabulary) -> None:
        if encoding_fingerprint(corpus.vocabulary) != encoding_fingerprint(vocabulary):
            raise ConfigError(
                f"{self.key}: {corpus.folder} was prepared with the same pieces, but a different"
                " tokenizer: they differ in letter case, accents, merges or how text is split."
                " Prepare it again with this run's vocabulary settings, or give the raw text."
            )
        is_old = corpus.version < WHOLE_DOCUMENTS_SINCE
        if is_old and isinstance(vocabulary, Tokenizer) and vocabulary.keeps_white_space:
            warn(
                f"{self.key}: an earlier release prepared {corpus.folder} without the white space"
                " between its sentences, which this tokenizer reads. Prepare it again."
            )

    def _has_changed(self, corpus: Corpus) -> bool:
        try:
            return self.text.origin() != corpus.origin["sources"]
        except InputError:  # Once it is prepared, the text itself need not be kept.
            return False


def _is_finished(folder: epath.Path) -> bool:
    return (folder / MANIFEST).exists() and not (folder / UNFINISHED).exists()


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) and names else list(names or ())


def _names_prepared_corpus(name: str) -> bool:
    if name.startswith(PREFIX):
        return False
    with read_errors(name):
        check_finished(name)
        return (locate(name) / MANIFEST).exists()


def training_corpora(config: RunConfig) -> list[NamedCorpus]:
    """Each name is a corpus of its own if they have weights, or if any is prepared."""
    data = config.data
    names = _listed(config.data.train)
    if len(names) < 2 or not (data.weights or any(map(_names_prepared_corpus, names))):
        return [NamedCorpus("data.train", "train", tuple(names), config.reading)]
    return [
        NamedCorpus("data.train", f"train-{number}", name, config.reading)
        for number, name in enumerate(names)
    ]


def held_out_corpora(config: RunConfig) -> dict[str, NamedCorpus]:
    """By name. A lone set's name is empty."""
    sets = config.data.eval or {}
    if not isinstance(sets, dict):
        return {"": NamedCorpus("data.eval", "eval", sets, config.reading)}
    return {
        name: NamedCorpus(f"data.eval.{name}", f"eval-{name}", names, config.reading)
        for name, names in sets.items()
    }
