"""Streaming text into a prepared corpus, on all cores and in bounded memory."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from jaxemb.data.corpus import (
    BEGINS_DOCUMENT,
    BEGINS_SENTENCE,
    BEGINS_WORD,
    FLAG_BITS,
    Chunk,
    Corpus,
    CorpusWriter,
)
from jaxemb.errors import InputError
from jaxemb.formats.sources import ReadOptions, can_reread, read_corpus_lines, size_of
from jaxemb.formats.storage import new_folder
from jaxemb.progress import Progress
from jaxemb.text.characters import utf8
from jaxemb.text.vocabulary import Vocabulary, WordVocabulary
from jaxemb.text.words import split_sentences, split_words

_CHUNK_CHARACTERS = 1 << 19
_LEAST_PARALLEL_CHUNKS = 4  # for fewer, starting the workers takes longer than the work
_MAX_COUNTED_STRINGS = 5_000_000

Line = tuple[str, bool]  # its text, and whether it begins a document


class CorpusOptions(ReadOptions):
    split_sentences: bool = True
    """Cut lines into sentences, so that a line may be a paragraph."""


def check_sources(sources: Sequence[str], options: ReadOptions) -> None:
    """Look into every source now, so that an empty or unreadable one is not found hours in."""
    for source in sources:
        if not can_reread(source):
            raise InputError(f"A corpus is read more than once, so it cannot be a pipe ({source}).")
        if not any(line.strip() for line in read_corpus_lines(source, options)):
            raise InputError(f"{source} has no text. Remove it from the corpus.")


def describe_sources(sources: Sequence[str]) -> list[list[Any]]:
    """Enough to notice that a corpus has changed, without reading it."""
    return [[Path(source).name, size_of(source)] for source in sources]


def _chunks(sources: Iterable[str], options: ReadOptions) -> Iterator[list[Line]]:
    chunk: list[Line] = []
    size, begins = 0, True
    for source in sources:
        for line in read_corpus_lines(source, options):
            is_blank = not line.strip()
            if not is_blank:
                chunk.append((line, begins))
                size += len(line) + 1
            begins = is_blank
            if size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    if chunk:
        yield chunk


def count_strings(sources: Sequence[str], options: ReadOptions) -> Counter[str]:
    """How often each string between white space occurs. Past a limit, the rarest are forgotten."""
    counts: Counter[str] = Counter()
    with Progress("Counting words", None) as progress:
        for chunk in _chunks(sources, options):
            strings = " ".join(line for line, _ in chunk).split()
            counts.update(strings)
            if len(counts) > _MAX_COUNTED_STRINGS:
                counts = Counter(dict(counts.most_common(_MAX_COUNTED_STRINGS // 2)))
            progress.advance(len(strings))
    return counts


def count_words(strings: Counter[str], pretokenized: bool) -> Counter[str]:
    counts: Counter[str] = Counter()
    for string, count in strings.items():
        for word in split_words(string, pretokenized):
            counts[word] += count
    return counts


def _encode(lines: list[Line], vocabulary: Vocabulary, options: CorpusOptions) -> Chunk:
    sentences = [
        (sentence, begins and not index)
        for line, begins in lines
        for index, sentence in enumerate(
            split_sentences(line) if options.split_sentences else [line]
        )
    ]
    unknown: dict[str, int] = {}
    if isinstance(vocabulary, WordVocabulary):
        ids, known = vocabulary.ids, len(vocabulary)
        numbered = (
            [ids.get(word) or known + unknown.setdefault(word, len(unknown)) for word in words]
            for words in (split_words(text, options.pretokenized) for text, _ in sentences)
        )
        encoded = [(np.array(row), np.ones(len(row), bool)) for row in numbered]
    else:
        encoded = vocabulary.cut_for_training([text for text, _ in sentences])
    rows = []
    for (row, begins_word), (_, begins_document) in zip(encoded, sentences, strict=True):
        tokens = row.astype(np.uint32) << FLAG_BITS | begins_word.astype(np.uint32) * BEGINS_WORD
        tokens[0] |= BEGINS_SENTENCE | BEGINS_DOCUMENT * begins_document
        rows.append(tokens)
    return Chunk(np.concatenate(rows), list(map(utf8, unknown)))


def prepare_corpus(
    sources: Sequence[str], options: CorpusOptions, vocabulary: Vocabulary, folder: Path
) -> Corpus:
    chunks = _chunks(sources, options)
    first = list(itertools.islice(chunks, _LEAST_PARALLEL_CHUNKS))
    workers = -1 if len(first) == _LEAST_PARALLEL_CHUNKS else 1
    jobs = (
        joblib.delayed(_encode)(lines, vocabulary, options)
        for lines in itertools.chain(first, chunks)
    )
    with new_folder(folder) as temporary, Progress("Tokenizing", None) as progress:
        writer = CorpusWriter(temporary, vocabulary)
        for chunk in joblib.Parallel(workers, return_as="generator", batch_size=1)(jobs):
            writer.add(chunk)
            progress.advance(len(chunk.tokens))
        writer.finish({"sources": describe_sources(sources), "options": options.model_dump()})
    return Corpus(folder)
