"""Which words of a text and its translation correspond, by the rule of awesome-align."""

import os
from typing import Any

import numpy as np
from scipy.special import softmax

from jaxemb.analysis import pictures
from jaxemb.analysis.pairs.piece_vectors import Embedded, embed_pairs, read_side_by_side
from jaxemb.errors import InputError
from jaxemb.formats.inputs import Texts, index_of
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.results import Figure, Table, new_figure, visible
from jaxemb.inference.model import ModelSource, as_model

Link = tuple[int, int]

_MIN_PROBABILITY = 1e-3
_MAX_DRAWN_WORDS = 150
_INCHES_PER_WORD = 0.24


def as_pharaoh(links: list[Link]) -> str:
    """As aligners write them: "0-0 1-2"."""
    return " ".join(f"{source}-{target}" for source, target in links)


class Alignments(Table):
    """A row for each pair: the words of its `source` and `target`, and their `links`."""

    def plot(self, row: int = 0) -> Figure:
        """One pair as a grid, with a mark where two words are linked."""
        if not -len(self) <= row < len(self):
            raise InputError(f"There is no row {row} among these {len(self):,}.")
        source, target, links = (self[row][key] for key in ("source", "target", "links"))
        if not (source and target) or max(len(source), len(target)) > _MAX_DRAWN_WORDS:
            raise InputError(f"A picture needs from 1 to {_MAX_DRAWN_WORDS} words on each side.")
        grid = np.zeros((len(source), len(target)))
        for link in links:
            grid[link] = 1
        figure = new_figure(*(1.5 + _INCHES_PER_WORD * len(words) for words in (target, source)))
        axes = figure.subplots()
        axes.pcolor(grid, cmap="Blues", vmin=0, vmax=1.3, ec="white", linewidth=1.5)
        style: dict[str, Any] = {"parse_math": False, "fontsize": 9}
        columns, rows = np.arange(len(target)) + 0.5, np.arange(len(source)) + 0.5
        axes.set_xticks(columns, map(visible, target), rotation=90, **style)
        axes.set_yticks(rows, map(visible, source), **style)
        axes.set(aspect="equal", ylim=(len(source), 0))
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        axes.spines[:].set_visible(False)
        return figure

    def save(self, path: str | os.PathLike[str], row: int = 0) -> None:
        pictures.save(path, lambda: self.plot(row))

    def _repr_html_(self) -> str:
        return Table(row | {"links": as_pharaoh(row["links"])} for row in self)._repr_html_()


def align(
    sources: Texts, targets: Texts, model: ModelSource, *, layer: int | None = None, **reading: Any
) -> Alignments:
    """A row for each pair, whose `links` are (source word, target word), counted from 0.

    model: for two languages, a multilingual one such as google-bert/bert-base-multilingual-cased.
    layer: by default, that at two thirds of the depth, which is 8 for that model.
    """
    pairs = read_side_by_side(ReadOptions.parse(reading, "align"), sources=sources, targets=targets)
    loaded = as_model(model)
    layer = round(2 / 3 * (loaded.num_layers - 1)) if layer is None else layer
    rows = Alignments()
    for line, (source, target) in enumerate(embed_pairs(loaded, pairs, layer)):
        source_words, target_words = source.encoding.text.words, target.encoding.text.words
        links = _links(source, target) if source_words and target_words else []
        rows.append({"line": line, "source": source_words, "target": target_words, "links": links})
    return rows.with_index(index_of(sources))


def _links(source: Embedded, target: Embedded) -> list[Link]:
    """Two pieces are linked if each gives the other some probability, and two words if any are."""
    scores = source.with_special[source.own] @ target.with_special[target.own].T
    is_linked = np.minimum(softmax(scores, axis=0), softmax(scores, axis=1)) > _MIN_PROBABILITY
    by_word = _any_in_words(_any_in_words(is_linked, source).T, target).T
    return [(first, second) for first, second in np.argwhere(by_word).tolist()]


def _any_in_words(by_piece: np.ndarray, text: Embedded) -> np.ndarray:
    so_far = np.cumulative_sum(by_piece, axis=0, dtype=np.int32, include_initial=True)
    firsts, ends = text.encoding.word_ranges.T
    return so_far[ends] > so_far[firsts]
