"""What `embed` gives: the vectors of one text, and a list of those."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxemb.formats.results import Table, data_frame


@dataclass(frozen=True, eq=False, repr=False)
class Embedding:
    """The vectors of one text."""

    words: list[str]
    """A label for each row: the words, the pieces, or the whole text, as `unit` chose."""
    spans: list[tuple[int, int]] | None
    """Each row's character offsets in the text. None if the text was a word list."""
    vectors: np.ndarray
    """(rows, dim), or (layers, rows, dim) for a list of layers."""
    line: int
    """The text's index among the inputs, from 0."""

    def __repr__(self) -> str:
        labels = [f"{word!r:.40}" for word in self.words[:12]]
        shown = ", ".join([*labels, "..."] if len(self.words) > 12 else labels)
        return f"Embedding(words=[{shown}], vectors={self.vectors.dtype}{list(self.vectors.shape)})"

    def to_pandas(self) -> Any:
        """A row for each word, and a column for each number. Layers follow one another."""
        if self.vectors.ndim == 2:
            return data_frame(self.vectors, index=self.words)
        layers, words, dim = self.vectors.shape
        index = [np.repeat(range(layers), words), self.words * layers]
        return data_frame(self.vectors.reshape(-1, dim), index=index)

    def _repr_html_(self) -> str:
        rows = self.vectors[-1] if self.vectors.ndim == 3 else self.vectors
        shown = Table(
            {"word": word, f"vectors, {self.vectors.shape}": [*vector[:6].tolist(), "…"]}
            for word, vector in zip(self.words, rows, strict=True)
        )
        return shown._repr_html_()


class Embeddings(list[Embedding]):
    """The results for many texts."""

    def __init__(self, results: Iterable[Embedding] = (), index: Any = None):
        super().__init__(results)
        self._index = index  # of the DataFrame or Series that held the texts

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Embeddings(found, self._index) if isinstance(index, slice) else found

    def to_pandas(self) -> Any:
        """A row for each word: its text's `line`, `word`, `start`, `end` and `vector`.

        With a list of layers, a vector is (layers, dim). A list of words has no offsets.
        """
        rows = []
        for result in self:
            spans: Any = result.spans or [(None, None)] * len(result.words)
            by_word = np.moveaxis(result.vectors, -2, 0)
            for word, (start, end), vector in zip(result.words, spans, by_word, strict=True):
                rows.append((result.line, word, start, end, vector))
        frame = data_frame(rows, columns=["line", "word", "start", "end", "vector"])
        if self._index is not None:
            frame.index = self._index.take(frame["line"].tolist())
        return frame.astype({"start": "Int64", "end": "Int64"})


def unit_length(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32, copy=False)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
