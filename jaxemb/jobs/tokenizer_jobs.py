"""Training a tokenizer's vocabulary, and showing how one tokenizes text."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from jaxemb.batching.packing import in_chunks
from jaxemb.checkpoint.loaded import find, name_of
from jaxemb.checkpoint.vocabulary_reading import read_vocabulary
from jaxemb.errors import InputError, check_choice
from jaxemb.formats.inputs import Data, Texts, each_text, find_inputs, is_lone
from jaxemb.pretraining.corpus import vocabulary_training
from jaxemb.pretraining.corpus.raw_text import CorpusOptions, RawText
from jaxemb.pretraining.corpus.vocabulary_training import Algorithm, Sample, Trained, count_words
from jaxemb.storage.paths import Name, locate
from jaxemb.storage.writing import check_unused, new_folder, write_files
from jaxemb.text.vocabularies.word_level import WordVocabulary
from jaxemb.text.vocabularies.word_tokens import WordIds
from jaxemb.text.words import Text

if TYPE_CHECKING:
    from jaxemb.inference.model import Model

_MAX_SIZE = 10_000_000
_CHUNK_CHARACTERS = 1 << 16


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
    reading = {"format": format, "column": column, "encoding": encoding}
    options = CorpusOptions.parse(reading | {"pretokenized": pretokenized}, "train_vocabulary")
    text = RawText(find_inputs(corpus, "files"), options)
    check_unused(output)
    with text.workers() as workers:
        text.check(workers)
        recipe = algorithm, size, lowercase, strip_accents
        trained = vocabulary_training.train_vocabulary(Sample(text, workers), *recipe)
    with new_folder(output) as folder:
        write_files(folder, trained.vocabulary.files())
        if trained.sentencepiece_model:
            (folder / "sentencepiece.model").write_bytes(trained.sentencepiece_model)
    return _report(trained, pretokenized)


def _report(trained: Trained, pretokenized: bool) -> dict[str, float]:
    vocabulary, strings, _ = trained
    pieces = unknown = 0
    for batch in in_chunks(strings, len, _CHUNK_CHARACTERS):
        # In running text a word follows a space, which a byte-level token includes.
        found = vocabulary.encode([f" {string}" for string in batch], pretokenized)
        counts = np.repeat([strings[string] for string in batch], found.sizes)
        is_unknown = (found.ids == vocabulary.unknown) | (found.ids >= len(vocabulary))
        pieces += int(counts.sum())
        unknown += int(counts[is_unknown].sum())
    words = count_words(strings, pretokenized).total()
    rates = {"pieces_per_word": pieces / words, "unknown_rate": unknown / max(pieces, 1)}
    return {"size": len(vocabulary), **rates}


def tokenize(
    texts: Texts,
    model: "Name | Model",
    *,
    sample: float | None = None,
    nbest: int | None = None,
    seed: int = 0,
) -> list[Any]:
    """Each text's tokens, under a model or a vocabulary. One string gives one list of tokens.

    For a sentencepiece vocabulary, `sample` draws a segmentation with that parameter instead of
    taking the best, and `nbest` makes each result a list of the best segmentations.
    """
    given = each_text(texts)
    results = list(tokenize_lazily(given, os.fspath(name_of(model)), sample, nbest, seed))
    return results[0] if is_lone(texts) else results


def tokenize_lazily(
    given: Iterable[str | Sequence[str]],
    model: str,
    sample: float | None,
    nbest: int | None,
    seed: int,
) -> Iterator[list[Any]]:
    vocabulary = read_vocabulary(model)
    texts = map(Text.of, given)
    if sample is not None or nbest is not None:
        from jaxemb.text.vocabularies.sentence_pieces import Segmenter

        segmenter = Segmenter(_read_sentencepiece_model(model), seed)
        if sample is not None and nbest is not None:
            raise InputError("Ask for a sample or for an n-best list, not both.")
        for string in (vocabulary.normalize(text.string) for text in texts):
            if sample is not None:
                yield segmenter.sample(string, sample)
            elif nbest is not None:
                yield segmenter.best(string, nbest)
    elif isinstance(vocabulary, WordVocabulary) and (lookup := _word_lookup(model, vocabulary)):
        for text in texts:
            yield [vocabulary.words[index] for index in lookup.encode(text.words)]
    else:
        for chunk in in_chunks(texts, lambda text: len(text.string), _CHUNK_CHARACTERS):
            yield from vocabulary.split(chunk)


def _word_lookup(model: str, vocabulary: WordVocabulary) -> WordIds | None:
    """A word-level model has its own way to look a word up, such as trying it in lower case."""
    from jaxemb.checkpoint import native  # which imports JAX
    from jaxemb.models.registry import word_tokens

    if in_memory := find(model):
        config = in_memory.config
    elif native.is_native(locate(model)):
        config, _ = native.read_description(locate(model))
    else:
        return None
    tokens = word_tokens(config, vocabulary)
    return tokens if isinstance(tokens, WordIds) else None


def _read_sentencepiece_model(name: str) -> bytes:
    path = locate(name)
    path = path if path.suffix == ".model" else path / "sentencepiece.model"
    if not path.exists():
        raise InputError(
            "Sampling and n-best lists need a sentencepiece model: a .model file, or the folder"
            " of a vocabulary trained with unigram or sentencepiece-bpe."
        )
    return path.read_bytes()
