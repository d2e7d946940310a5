"""A word's uses, clustered into senses."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxemb.analysis import pictures, uses
from jaxemb.analysis.uses import Corpus, Line
from jaxemb.errors import InputError, needs_extra, warn
from jaxemb.formats.results import Table
from jaxemb.formats.sources import ReadOptions
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.text.words import split_sentences

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_MOST_SENSES = 6
_LEAST_USES = 3


class Senses(Table):
    """A row for each use, by sense from the commonest, and in each from the most typical."""

    def typical(self, count: int = 3) -> Table:
        by_sense = itertools.groupby(self, lambda row: row["sense"])
        return Table(row for _, rows in by_sense for row in itertools.islice(rows, count))

    def plot(self) -> "Figure":
        """A Matplotlib figure."""
        return pictures.plot_senses(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """A picture, or for a name that ends in .html, a page where hovering shows a sentence."""
        pictures.save(path, self.plot, lambda: pictures.senses_page(self))

    def _repr_html_(self) -> str:
        shown = ("sense", "text", "start", "end")
        return Table({key: row[key] for key in shown} for row in self.typical())._repr_html_()


def senses(
    word: str,
    corpus: Corpus,
    model: ModelSource,
    *,
    count: int | None = None,
    layer: int = -1,
    limit: int = 1000,
    **reading: Any,
) -> Senses:
    """Cluster the uses of `word` in the first `limit` sentences that hold it.

    Without a `count` of senses, the one from 2 to 6 with the best silhouette is taken.
    """
    with needs_extra("analysis"):
        from sklearn import cluster, decomposition, metrics
    uses.check_positive(limit=limit, count=1 if count is None else count)
    lines = uses.holding(word, uses.read_corpus(corpus, ReadOptions.parse(reading, "senses")))
    sentences = list(itertools.islice(_distinct(uses.holding(word, _sentences(lines))), limit + 1))
    if len(sentences) > limit:
        warn(f"Only the first {limit:,} sentences with '{word}' are used. The limit can be raised.")
        sentences.pop()
    if len(sentences) < max(_LEAST_USES, count or 0):
        raise InputError(f"Only {len(sentences)} different sentence(s) have '{word}': too few.")
    rows, found = [], []
    for line, result in uses.embed_lines(as_model(model), sentences, layer, len(sentences)):
        for place in uses.places_of(word, result.words):
            rows.append(uses.describe(line, result, place))
            found.append(result.vectors[place].copy())
    vectors = uses.unit_length(np.array(found))
    if np.ptp(vectors, axis=0).max() < 1e-5:
        raise InputError(f"Every use of '{word}' has the same vector in layer {layer}.")

    counts = [count] if count else range(2, min(_MOST_SENSES, len(rows) - 1) + 1)
    fits = [cluster.KMeans(k, n_init=10, random_state=0).fit(vectors) for k in counts]
    if not count:
        fits.sort(key=lambda fit: -metrics.silhouette_score(vectors, fit.labels_))
    clusters = fits[0].labels_
    numbers = np.argsort(np.argsort(-np.bincount(clusters), kind="stable")) + 1
    scores = (vectors * uses.unit_length(fits[0].cluster_centers_)[clusters]).sum(axis=1)
    points = decomposition.PCA(2, random_state=0).fit_transform(vectors).tolist()
    described = (
        {"sense": int(numbers[own]), "score": float(score), **row, "x": x, "y": y}
        for own, score, row, (x, y) in zip(clusters, scores, rows, points, strict=True)
    )
    return Senses(sorted(described, key=lambda row: (row["sense"], -row["score"])))


def _sentences(lines: Iterable[Line]) -> Iterator[Line]:
    for number, text in lines:
        for sentence in split_sentences(text) if isinstance(text, str) else [text]:
            yield Line(number, sentence)


def _distinct(lines: Iterable[Line]) -> Iterator[Line]:
    """A repeated sentence would be a cluster of its own."""
    seen = set()
    for line in lines:
        if (key := tuple(line.text)) not in seen:
            seen.add(key)
            yield line
