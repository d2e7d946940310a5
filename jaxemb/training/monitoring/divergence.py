"""Telling a run that has diverged from one that is merely noisy."""

import math
import statistics
from collections.abc import Sequence

PATIENCE = 100  # The loss may stay high for so many steps, so that a spike can pass.
_DECAY = 0.9  # The moving average then covers about ten steps.
_MIN_RISE = 1.0  # A loss near zero can double by chance.


class LossWatch:
    """The loss is high while its moving average is far above the lowest that it has been."""

    def __init__(self, factor: float | None, earlier: Sequence[float] = ()):
        """`earlier` has the losses that were logged before a resume."""
        self._factor = factor
        self._noise = 0.0
        self.mean = self.lowest = statistics.median(earlier[-5:]) if earlier else math.inf
        self.high_steps = 0

    def add(self, loss: float) -> None:
        before = loss if math.isinf(self.mean) else self.mean
        self.mean = _DECAY * before + (1 - _DECAY) * loss
        self.lowest = min(self.lowest, self.mean)
        if not self._factor:
            return
        rise = max((self._factor - 1) * self.lowest, _MIN_RISE, 3 * self._noise)
        if self.mean > self.lowest + rise:
            self.high_steps += 1
        else:
            self.high_steps = 0
            # Noise is measured from the falls alone, so that a divergence cannot pass for noise.
            self._noise += (max(before - loss, 0) * 2 - self._noise) / 50
