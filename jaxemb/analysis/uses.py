"""The uses of a word in a corpus, each with its vector."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxemb.errors import InputError
from jaxemb.formats.sources import ReadOptions, find_sources, read_texts
from jaxemb.formats.vectors import Embedding
from jaxemb.inference.model import Input, Model
from jaxemb.progress import Progress
from jaxemb.text.words import Text

Corpus = str | os.PathLike[str] | Iterable[Input]
"""A file, a folder or a glob, or else the texts themselves."""


class Line(NamedTuple):
    number: int
    text: Input


def read_corpus(corpus: Corpus, options: ReadOptions) -> Iterator[Line]:
    if isinstance(corpus, str | os.PathLike):
        sources = find_sources([corpus])
        corpus = (text for source in sources for text in read_texts(source, options))
    elif options.pretokenized:
        corpus = (text.split() if isinstance(text, str) else text for text in corpus)
    return itertools.starmap(Line, enumerate(corpus))


def places_of(word: str, words: Sequence[str]) -> list[int]:
    """Letter case does not make another word."""
    wanted = word.casefold()
    return [index for index, other in enumerate(words) if other.casefold() == wanted]


def holding(word: str, lines: Iterable[Line]) -> Iterator[Line]:
    for line in lines:
        may_hold = not isinstance(line.text, str) or word.casefold() in line.text.casefold()
        if may_hold and places_of(word, Text.of(line.text).words):
            yield line


def embed_lines(
    model: Model, lines: Iterable[Line], layer: int, total: int | None = None
) -> Iterator[tuple[Line, Embedding]]:
    lines, copies = itertools.tee(lines)
    results = model.stream((line.text for line in copies), layers=layer)
    with Progress("Embedding", total, show=total is None or total > 100) as progress:
        for line, result in zip(lines, results, strict=True):
            progress.advance()
            yield line, result


def describe(line: Line, result: Embedding, index: int) -> dict[str, Any]:
    """A use of a word, as a row of a table."""
    words, text = result.words, line.text
    if isinstance(text, str) and result.spans:
        start = result.spans[index][0]
    else:
        text, start = " ".join(words), sum(len(word) + 1 for word in words[:index])
    word = words[index]
    return {
        "text": text,
        "word": word,
        "line": line.number,
        "start": start,
        "end": start + len(word),
    }


def unit_length(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32, copy=False)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def check_positive(**numbers: int) -> None:
    for name, number in numbers.items():
        if not isinstance(number, int | np.integer) or number < 1:
            raise InputError(f"{name} must be a whole number from 1, not {number!r}.")
