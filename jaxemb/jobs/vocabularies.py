"""The jobs that users start around vocabularies: train one, and see how it tokenizes text."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, get_args

import numpy as np
from etils import epath

from jaxemb.checkpoint.loaded import Loaded, find, name_of
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.errors import InputError, check_choice
from jaxemb.formats.inputs import Data, Texts, each_text, find_inputs, is_lone
from jaxemb.pretraining.corpus import vocabulary_training
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, RawText
from jaxemb.pretraining.corpus.vocabulary_training import (
    Algorithm,
    Recipe,
    Sample,
    Trained,
    count_words,
)
from jaxemb.storage.paths import Name, locate
from jaxemb.storage.writing import check_unused, new_folder, write_files
from jaxemb.text.vocabularies.vocabulary import Vocabulary
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.words import Text

T = TypeVar("T")

_MAX_SIZE = 10_000_000


def train_vocabulary(
    corpus: Data,
    output: Name,
    *,
    algorithm: Algorithm = "wordpiece",
    size: int = 30_000,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
    pretokenized: bool = False,
    format: str | None = None,
    column: str | None = None,
    encoding: str | None = None,
) -> dict[str, float]:
    """Write a new folder for `vocabulary.path` or `tokenize`, with at most `size` entries.

    Returns its `size`, and its `pieces_per_word` and `unknown_rate` on the corpus.
    """
    check_choice("algorithm", algorithm, get_args(Algorithm))
    if not 4 <= size <= _MAX_SIZE:
        raise InputError(f"The size must be from 4 to {_MAX_SIZE:,}, not {size:,}.")
    reading = {
        "format": format,
        "column": column,
        "encoding": encoding,
        "pretokenized": pretokenized,
    }
    options = CorpusOptions.parse(reading, "train_vocabulary")
    text = RawText(find_inputs(corpus, "files"), options)
    check_unused(output)
    with text.workers() as workers:
        text.check(workers)
        recipe = Recipe(algorithm, size, lowercase, strip_accents)
        trained = vocabulary_training.train_vocabulary(Sample(text, workers), recipe)
    with new_folder(output) as folder:
        write_files(folder, trained.vocabulary.files())
        if trained.sentencepiece_model:
            (folder / "sentencepiece.model").write_bytes(trained.sentencepiece_model)
    return _report(trained, pretokenized)


def _report(trained: Trained, pretokenized: bool) -> dict[str, float]:
    vocabulary, strings, _ = trained
    counts = iter(strings.values())
    pieces = unknown = 0
    for batch in _batches(strings):
        # In running text a word follows a space, which a byte-level piece includes.
        found = vocabulary.encode([f" {string}" for string in batch], pretokenized)
        weights = np.repeat(np.fromiter(counts, np.int64, len(batch)), found.sizes)
        is_unknown = (found.ids == vocabulary.unknown) | (found.ids >= len(vocabulary))
        pieces, unknown = pieces + int(weights.sum()), unknown + int(weights[is_unknown].sum())
    words = count_words(strings, pretokenized).total()
    rates = {"pieces_per_word": pieces / words, "unknown_rate": unknown / max(pieces, 1)}
    return {"size": len(vocabulary), **rates}


def _batches(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, 1024)), [])


def tokenize(
    texts: Texts,
    model: Name | Loaded,
    *,
    sample: float | None = None,
    nbest: int | None = None,
    seed: int = 0,
) -> list[Any]:
    """Each text's pieces, under a model or a vocabulary. A lone string gives a lone result.

    A table gives those of its text column.

    For a sentencepiece vocabulary, `sample` draws a segmentation with that parameter instead of
    taking the best, and `nbest` makes each result a list of the best segmentations.
    """
    given = each_text(texts)
    results = list(tokenize_lazily(given, os.fspath(name_of(model)), sample, nbest, seed))
    return results[0] if is_lone(texts) else results


def tokenize_lazily(
    texts: Iterable[str | Sequence[str]],
    model: str,
    sample: float | None,
    nbest: int | None,
    seed: int,
) -> Iterator[list[Any]]:
    vocabulary = read_vocabulary(model)
    if sample is None and nbest is None:
        split = _splitter(model, vocabulary)
        return itertools.chain.from_iterable(map(split, _batches(map(Text.of, texts))))
    segment = _other_segmentations(locate(model), sample, nbest, seed)
    return (segment(vocabulary.normalize(Text.of(text).string)) for text in texts)


def _splitter(model: str, vocabulary: Vocabulary) -> Callable[[list[Text]], list[list[str]]]:
    """A word-level model has its own way to look a word up, such as trying it in lower case."""
    if not isinstance(vocabulary, WordVocabulary):
        return vocabulary.split

    from jaxemb.checkpoint import native  # which imports JAX
    from jaxemb.models.registry import word_tokens
    from jaxemb.text.vocabularies.word_tokens import WordIds

    if in_memory := find(model):
        config = in_memory.config
    elif native.is_native(locate(model)):
        config, _ = native.read_description(locate(model))
    else:
        return vocabulary.split
    tokens = word_tokens(config, vocabulary)
    if not isinstance(tokens, WordIds):
        return vocabulary.split

    def split(texts: list[Text]) -> list[list[str]]:
        return [[vocabulary.words[index] for index in tokens.encode(text.words)] for text in texts]

    return split


def _other_segmentations(
    path: epath.Path, sample: float | None, nbest: int | None, seed: int
) -> Callable[[str], list[str] | list[list[str]]]:
    from jaxemb.text.vocabularies.sentence_pieces import Segmenter

    path = path if path.suffix == ".model" else path / "sentencepiece.model"
    if not path.exists():
        raise InputError(
            "Sampling and n-best lists need a sentencepiece model: a .model file, or the folder"
            " of a vocabulary trained with unigram or sentencepiece-bpe."
        )
    segmenter = Segmenter(path.read_bytes(), seed)
    if sample is not None and nbest is not None:
        raise InputError("Ask for a sample or for an n-best list, not both.")
    if sample is not None:
        return functools.partial(segmenter.sample, alpha=sample)
    return functools.partial(segmenter.best, count=nbest or 0)
