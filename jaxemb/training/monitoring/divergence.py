"""Telling a run that has diverged from one that is merely noisy."""

import math
import statistics
from collections.abc import Sequence

PATIENCE = 100  # how many steps the loss may stay high, so that a spike can pass
_MEMORY = 0.9  # of the running mean, which so covers about ten steps
_LEAST_RISE = 1.0  # a loss near zero can double by chance


class LossWatch:
    """The loss is high while its running mean is far above the least that the mean has been."""

    def __init__(self, factor: float | None, earlier: Sequence[float] = ()):
        """`earlier` has the losses that were logged before a resume."""
        self._factor = factor
        self.mean = self.least = statistics.median(earlier[-5:]) if earlier else math.inf
        self.high_steps, self._noise = 0, 0.0

    def add(self, loss: float) -> None:
        before = loss if math.isinf(self.mean) else self.mean
        self.mean = _MEMORY * before + (1 - _MEMORY) * loss
        self.least = min(self.least, self.mean)
        if not self._factor:
            return
        rise = max((self._factor - 1) * self.least, _LEAST_RISE, 3 * self._noise)
        self.high_steps = self.high_steps + 1 if self.mean > self.least + rise else 0
        # The losses of small batches scatter to both sides of the mean. That noise is measured
        # from the falls alone, so that a divergence cannot pass for more of it.
        if not self.high_steps:
            self._noise += (max(before - loss, 0) * 2 - self._noise) / 50
