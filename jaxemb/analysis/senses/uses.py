"""The uses of a word, each with its vector."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Literal, cast

import numpy as np
from jaxtyping import Float

from jaxemb.analysis.senses.passages import Passage
from jaxemb.batching.packing import in_chunks
from jaxemb.formats.results import Row, Table
from jaxemb.inference.model import Model
from jaxemb.progress import Progress
from jaxemb.text.words import StringOrWords

Vectors = Float[np.ndarray, "uses dim"]
_Layers = int | Literal["all"]
_CHUNK_CHARACTERS = 1 << 16


class Use(Row):
    """A row that carries its vector, so that the two stay together when rows are rearranged."""

    def __init__(self, columns: dict[str, Any], vector: np.ndarray):
        super().__init__(columns)
        self.vector = vector


class Uses(Table):
    """A row for each use."""

    @property
    def vectors(self) -> Vectors:
        """The model's vector for each row."""
        vectors = [row.vector for row in cast(list[Use], self)]
        return np.array(vectors, np.float32) if vectors else np.empty((0, 0), np.float32)

    def _repr_html_(self) -> str:
        """A table leaves out the coordinates on the map, which mean nothing to its reader."""
        shown = Table({key: row[key] for key in row if key not in ("x", "y")} for row in self)
        return shown._repr_html_()


def corpus_column(name: object) -> dict[str, Any]:
    """Only a named corpus has one."""
    return {} if name is None else {"corpus": name}


def embed_uses(
    model: Model, passages: Iterable[Passage], layer: int, total: int | None = None
) -> Generator[tuple[Passage, Vectors], None, None]:
    """Each passage, with a vector for each of its spans."""
    with Progress("Embedding", total, show=total is None or total > 100) as progress:
        for chunk in in_chunks(passages, lambda passage: len(passage.string), _CHUNK_CHARACTERS):
            texts = [passage.text for passage in chunk for _ in passage.spans]
            spans = [span for passage in chunk for span in passage.spans]
            vectors = model.embed_spans(texts, spans, layers=layer)
            ends = np.cumsum([len(passage.spans) for passage in chunk])
            progress.advance(len(chunk))
            yield from zip(chunk, np.split(vectors, ends[:-1]), strict=True)


def embed_lines(
    model: Model, lines: Iterable[StringOrWords], layers: _Layers, total: int | None = None
) -> Iterator[tuple[StringOrWords, np.ndarray]]:
    """Each line, with the vectors of its words."""
    lines, copies = itertools.tee(lines)
    results = model.stream(copies, layers=layers)
    with Progress("Embedding", total, show=total is None or total > 100) as progress:
        for line, result in zip(lines, results, strict=True):
            progress.advance()
            yield line, result.vectors
