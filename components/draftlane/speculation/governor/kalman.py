"""A linear fit whose coefficients drift, and whose measurements have spikes."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SURPRISE = 2.5
"""A measurement this many standard deviations from the prediction counts for less, the further the less."""
PERSISTENCE = 3
"""After so many surprises in a row, in one direction, it is the fit that is wrong."""
NOISE_WINDOW = 32
MIN_NOISE = 0.01


class KalmanFit:
    """Estimates w in y = w . x, and how well w is known."""

    def __init__(self, mean: Floats, covariance: Floats) -> None:
        self.mean = mean
        self.covariance = covariance.copy()
        self._noise = 0.1**2
        self._surprises = 0

    def drift(self, covariance: Floats) -> None:
        """Time has passed, and the coefficients may have moved by this much."""
        self.covariance += covariance

    def deviation(self, x: Floats) -> float:
        """Of its prediction at `x`."""
        return math.sqrt(max(float(x @ self.covariance @ x), 0.0))

    def keep_positive(self, indices: list[int]) -> None:
        """Raises these coefficients to 0 where they are below it, and moves those that made up for them."""
        for index in indices:
            if self.mean[index] < 0 < self.covariance[index, index]:
                self.mean -= self.covariance[index] * (self.mean[index] / self.covariance[index, index])

    def observe(self, x: Floats, y: float, unit: float = 1.0) -> bool:
        """Returns False if the fit has lost track, which its owner must then put right.

        The noise is learnt as a multiple of `unit`.
        """
        spread = self.covariance @ x
        variance = float(spread @ x)
        noise = self._noise * unit**2
        error = y - float(self.mean @ x)
        surprise = error**2 / (variance + noise)

        if surprise <= SURPRISE**2:
            self._surprises = 0
        else:
            direction = 1 if error > 0 else -1
            self._surprises = direction + (self._surprises if self._surprises * direction > 0 else 0)
            if abs(self._surprises) == PERSISTENCE:
                self._surprises = 0
                return False

        gain = spread / max(variance + noise, error**2 / SURPRISE**2)
        self.mean += gain * error
        self.covariance -= gain[:, None] * spread
        self._noise *= 1 + (min(surprise, SURPRISE**2) - 1) / NOISE_WINDOW
        self._noise = max(self._noise, MIN_NOISE**2)
        return True
