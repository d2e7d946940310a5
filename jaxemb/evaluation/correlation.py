"""How well a model's cosines follow people's ratings."""

from collections.abc import Sequence

import numpy as np


def correlations(ratings: Sequence[float], cosines: Sequence[float]) -> dict[str, float]:
    return {
        "spearman": float(np.corrcoef(_ranks(ratings), _ranks(cosines))[0, 1]),
        "pearson": float(np.corrcoef(ratings, cosines)[0, 1]),
    }


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Ties share their mean rank. Importing scipy.stats for this would take a second and 30 MB."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]
