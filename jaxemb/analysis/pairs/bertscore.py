"""BERTScore (Zhang et al. 2020): each piece of a text is matched with its nearest in the other."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxemb.analysis.pairs.piece_vectors import Embedded, embed_pairs, read_side_by_side
from jaxemb.batching.packing import in_chunks
from jaxemb.batching.preprocessor import Encoding, Preprocessor
from jaxemb.errors import Caveats, InputError, warn
from jaxemb.formats.embeddings import unit_length
from jaxemb.formats.inputs import Texts, count_characters, index_of
from jaxemb.formats.reading import ReadOptions
from jaxemb.formats.results import Table
from jaxemb.formats.texts import Input, Words
from jaxemb.inference.model import ModelSource, as_model

Weights = Callable[[Encoding], np.ndarray]

# Those that its authors chose on WMT16, by a model's family and depth.
_CUSTOMARY_LAYERS = {
    ("bert", 12): 9,
    ("bert", 24): 18,
    ("distilbert", 6): 5,
    ("roberta", 6): 5,
    ("roberta", 12): 10,
    ("roberta", 24): 17,
    ("xlm-roberta", 12): 9,
    ("xlm-roberta", 24): 17,
    ("xlnet", 12): 5,
    ("xlnet", 24): 7,
}
_CHUNK_CHARACTERS = 1 << 17


def bertscore(
    candidates: Texts,
    references: Texts,
    model: ModelSource,
    *,
    layer: int | None = None,
    idf: bool = False,
    **reading: Any,
) -> Table:
    """A row for each candidate and its reference, with `precision`, `recall` and `f1`.

    layer: by default the model's customary one, or if it has none, that at 3/4 of its depth.
    idf: weigh each piece by its inverse document frequency among the references.
    """
    options = ReadOptions.parse(reading, "bertscore")
    given = read_side_by_side(options, candidates=candidates, references=references)
    pairs = [(_spaced(candidate), _spaced(reference)) for candidate, reference in given]
    if idf and len(pairs) == 1:
        raise InputError("idf is counted over the references, and so needs more than one.")
    loaded = as_model(model)
    if layer is None:
        traits = loaded.config.traits()
        layer = _CUSTOMARY_LAYERS.get((traits.name, traits.depth), round(3 / 4 * traits.depth))
    weights: Weights = _equal_weights
    if idf:
        weights = _idf_weights([reference for _, reference in pairs], loaded.runner.preprocessor)

    rows, blank = Table(), []
    for line, (candidate, reference) in enumerate(embed_pairs(loaded, pairs, layer)):
        if candidate.encoding.text.words and reference.encoding.text.words:
            precision, recall = _precision_and_recall(candidate, reference, weights)
        else:
            precision = recall = 0.0
            blank.append(line)
        f1 = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
        rows.append({"line": line, "precision": precision, "recall": recall, "f1": f1})
    if blank:
        warn(
            f"{len(blank):,} pair(s) have an empty text, and score 0. The first is line {blank[0]}."
        )
    return rows.with_index(index_of(candidates))


def _spaced(text: str | Words) -> str | Words:
    """With a space before it, RoBERTa cuts the first word as it would cut that word anywhere."""
    return f" {text.strip()}" if isinstance(text, str) else text


def _precision_and_recall(
    candidate: Embedded, reference: Embedded, weights_of: Weights
) -> tuple[float, float]:
    """Special tokens can be matched, but weigh nothing."""
    cosines = unit_length(candidate.with_special) @ unit_length(reference.with_special).T

    def mean_best(text: Embedded, best: np.ndarray) -> float:
        weights = weights_of(text.encoding)
        return float(np.average(best[text.own], weights=weights if weights.any() else None))

    return mean_best(candidate, cosines.max(axis=1)), mean_best(reference, cosines.max(axis=0))


def _equal_weights(encoding: Encoding) -> np.ndarray:
    return np.ones(len(encoding.ids))


def _idf_weights(references: Sequence[str | Words], preprocessor: Preprocessor) -> Weights:
    counts: Counter[str] = Counter()
    for chunk in in_chunks(map(Input, references), count_characters, _CHUNK_CHARACTERS):
        for encoding in preprocessor.encode(chunk, Caveats()):
            counts.update(set(preprocessor.labels(encoding)))

    def weights(encoding: Encoding) -> np.ndarray:
        pieces = preprocessor.labels(encoding)
        return np.array([math.log((len(references) + 1) / (counts[each] + 1)) for each in pieces])

    return weights
