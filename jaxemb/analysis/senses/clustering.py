"""A word's uses, clustered into senses, in one corpus or in several that are compared."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxemb.analysis import pictures
from jaxemb.analysis.senses import sense_pictures, uses
from jaxemb.analysis.senses.change_measures import Sample, measure_change
from jaxemb.analysis.senses.passages import Forms, Passage, RandomPassages, first_distinct
from jaxemb.analysis.senses.uses import Use, Uses, Vectors, corpus_column
from jaxemb.analysis.shared_arguments import Corpora, check_one_layer, check_positive, find_corpora
from jaxemb.errors import InputError, needs_extra, warn
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.inputs import each_text, index_of
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.results import Figure, Table
from jaxemb.inference.model import ModelSource, as_model
from jaxemb.text.words import StringOrWords

_MAX_SENSES = 6
_MIN_USES = 3
_SILHOUETTE_USES = 3000  # The silhouette's cost grows with the square of the uses.


class Senses(Uses):
    """A row for each use: by corpus, then by sense from the commonest, then the most typical."""

    def typical(self, count: int = 3) -> Uses:
        """The uses nearest to each sense's centre, `count` from each corpus."""
        by_sense = sorted(self, key=lambda row: row["sense"])
        groups = itertools.groupby(by_sense, lambda row: (row["sense"], row.get("corpus")))
        return Uses(row for _, rows in groups for row in itertools.islice(rows, count))

    def shares(self) -> Table:
        """A row for each sense in each corpus: its `uses`, and their `share` of that corpus's."""
        counts = Counter((row["sense"], row.get("corpus")) for row in self)
        totals = Counter(row.get("corpus") for row in self)
        rows = Table()
        for sense, name in itertools.product(sorted({row["sense"] for row in self}), totals):
            count = counts[sense, name]
            share = count / totals[name]
            rows.append({"sense": sense, **corpus_column(name), "uses": count, "share": share})
        return rows

    def change(self) -> Table:
        """A row for each pair of corpora and each `measure` of how their uses differ.

        jsd: the Jensen-Shannon divergence of the senses' shares, in bits.
        prt: the cosine distance between the two mean vectors.
        apd: the mean cosine distance between a use in one corpus and a use in the other.

        `noise` is the measure's mean when the lines are shuffled between the two corpora, and
        `p` is how often it then reaches `value`.
        """
        samples = {name: self._sample(name) for name in self._corpora()}
        if len(samples) < 2:
            raise InputError(
                "Change is between corpora. Give senses a dict of two or more, such as"
                " {'old': 'a.txt', 'new': 'b.txt'}."
            )
        return Table(
            {"corpus": first, "other": second, **row}
            for first, second in itertools.combinations(samples, 2)
            for row in measure_change(samples[first], samples[second])
        )

    def plot(self) -> Figure:
        if len(self._corpora()) > 1:
            return sense_pictures.plot_comparison(self, self.shares(), self._lone_change())
        return sense_pictures.plot_senses(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """A picture, or for a name that ends in .html, a page where hovering shows a sentence."""
        pictures.save(
            path, self.plot, lambda: sense_pictures.page(self, self.shares(), self._lone_change())
        )

    def _corpora(self) -> list[Any]:
        return list(dict.fromkeys(row.get("corpus") for row in self))

    def _lone_change(self) -> Table:
        """A picture has room for the measures of one pair."""
        return self.change() if len(self._corpora()) == 2 else Table()

    def _sample(self, name: object) -> Sample:
        own = Uses(row for row in self if row.get("corpus") == name)
        lines, numbers = np.array([(row["line"], row["sense"]) for row in own]).T
        one_hot = numbers[:, None] == np.unique([row["sense"] for row in self])
        return Sample(lines, one_hot, unit_length(own.vectors))

    def _repr_html_(self) -> str:
        return self.typical()._repr_html_()


def senses(
    word: str | Iterable[str],
    corpus: Corpora,
    model: ModelSource,
    *,
    count: int | None = None,
    layer: int = -1,
    limit: int = 1000,
    match_case: bool = False,
    seed: int = 0,
    **reading: Any,
) -> Senses:
    """Cluster the uses of a word, a phrase, or any of a list of forms.

    corpus: a path, a table or texts. A dict from names to those compares them: their uses are
        clustered together, and the result gives `shares()` and `change()`.
    count: how many senses. By default, the number from 2 to 6 with the best silhouette.
    limit: the most sentences from each corpus: the first ones of a lone corpus, and of named ones
        a random sample, which `seed` chooses.
    """
    with needs_extra("analysis"):
        from sklearn.decomposition import PCA
    check_positive(limit=limit, count=1 if count is None else count)
    check_one_layer(layer)
    forms = Forms(word, match_case)
    options = ReadOptions.parse(reading, "senses")
    sources = find_corpora(corpus)
    corpora = {name: each_text(found, options, "files") for name, found in sources.items()}
    chosen = {name: _choose(name, lines, forms, limit, seed) for name, lines in corpora.items()}
    sentences = list(itertools.chain.from_iterable(chosen.values()))
    if len(sentences) < max(_MIN_USES, count or 0):
        raise InputError(f"Only {len(sentences)} different sentence(s) have {forms}: too few.")

    embedded = uses.embed_uses(as_model(model), sentences, layer, len(sentences))
    vectors = np.concatenate([own for _, own in embedded])
    directions = unit_length(vectors)
    if np.ptp(directions, axis=0).max() < 1e-5:
        raise InputError(f"Every use of {forms} has the same vector in layer {layer}.")
    numbers, scores = _cluster(directions, count)
    points = PCA(2, random_state=0).fit_transform(directions).tolist()

    named = [(name, sentence) for name in chosen for sentence in chosen[name]]
    occurrences = [(name, sentence, span) for name, sentence in named for span in sentence.spans]
    found = Senses()
    for index, (name, sentence, span) in enumerate(occurrences):
        x, y = points[index]
        columns = corpus_column(name) | {"sense": numbers[index], "score": scores[index]}
        found.append(Use(columns | sentence.describe(span) | {"x": x, "y": y}, vectors[index]))
    order = list(chosen)
    found.sort(key=lambda row: (order.index(row.get("corpus")), row["sense"], -row["score"]))
    return found.with_index(index_of(corpus))


def _choose(
    name: object, lines: Iterable[StringOrWords], forms: Forms, limit: int, seed: int
) -> list[Passage]:
    """A corpus is often in order of date, topic or label, so its start would bias a comparison."""
    sentences = (sentence for line in forms.passages(lines) for sentence in line.sentences())
    sample = RandomPassages(limit + 1, seed)
    if name is None:
        chosen = first_distinct(sentences, limit + 1)
        which = f"the first {limit:,} sentences with {forms}"
    else:
        for sentence in sentences:
            sample.add(sentence)
        chosen = sample.passages()
        which = f"a random {limit:,} of the sentences with {forms} in '{name}'"
        if not chosen:
            raise InputError(f"The corpus '{name}' has no use of {forms}. Leave it out.")
    if len(chosen) > limit:
        warn(f"Only {which} are used. The limit can be raised.")
    return chosen[:limit]


def _cluster(directions: Vectors, count: int | None) -> tuple[list[int], list[float]]:
    """Each use's sense, from 1 for the commonest, and its cosine with that sense's centre."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score
    from threadpoolctl import threadpool_limits

    def silhouette(fit: KMeans) -> float:
        spaced = np.arange(0, len(directions), math.ceil(len(directions) / _SILHOUETTE_USES))
        _, one_of_each = np.unique(fit.labels_, return_index=True)
        sample = np.union1d(spaced, one_of_each)
        return float(silhouette_score(directions[sample], fit.labels_[sample]))

    most = min(_MAX_SENSES, len(directions) - 1, len({row.tobytes() for row in directions}))
    counts = [count] if count else range(2, most + 1)
    # Each step is so short that, on a busy machine, threads spend it waiting for one another.
    with threadpool_limits(1):
        fits = [KMeans(k, n_init=10, random_state=0).fit(directions) for k in counts]
    best = fits[0] if count else max(fits, key=silhouette)
    numbers = np.argsort(np.argsort(-np.bincount(best.labels_), kind="stable")) + 1
    scores = (directions * unit_length(best.cluster_centers_)[best.labels_]).sum(axis=1)
    return numbers[best.labels_].tolist(), scores.tolist()
