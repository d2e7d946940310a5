import jax
import numpy as np
import pytest

from jaxemb.layers.dropout import drop


def test_elements_are_dropped_at_the_rate_and_independently():
    first, second = (
        np.asarray(drop(np.ones((8, 128, 512)), 0.1, jax.random.key(n))) for n in (0, 1)
    )
    assert np.unique(first) == pytest.approx([0, 1 / 0.9])
    dropped = first == 0
    assert dropped.mean() == pytest.approx(0.1, abs=0.002)
    for other in (second == 0, *(np.roll(dropped, 1, axis) for axis in range(3))):
        assert (dropped & other).mean() == pytest.approx(0.01, abs=0.0006)
    for axis, size in ((2, 512), (1, 128)):  # counts vary as a binomial's do
        assert dropped.sum(axis).var() == pytest.approx(size * 0.09, rel=0.15)
