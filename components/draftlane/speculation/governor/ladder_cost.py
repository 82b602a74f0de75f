"""What a step costs when the whole batch runs at one depth."""

import math
from collections.abc import Sequence

import numpy as np

from draftlane.speculation.governor.kalman import Floats, KalmanFit
from draftlane.speculation.governor.load import Load

# All are standard deviations of log time. They say how little is known, not what any machine is like.
SLOPE_DOUBT = 0.3
RUNG_DOUBT = 0.15
LEVEL_DRIFT = 0.005
RUNG_DRIFT = 0.001


class LadderCost:
    """Log step time at each rung, for one cell of load.

    Nothing forces the curve to be smooth: graph sizes and kernel tiles put real cliffs in it. A change that
    affects every rung alike, such as a busier machine, is tracked apart, so old timings stay comparable.
    """

    def __init__(self, depths: Sequence[int], load: Load) -> None:
        self._batch_size = load.batch_size
        self._rungs = len(depths)
        self.timings = [0] * self._rungs
        """How many steps have been timed at each rung."""

        # The last coefficient is the exponent of the batch size, which varies within a cell.
        widths = np.append(np.log1p(depths), 0.0)
        level = np.append(np.ones(self._rungs), 0.0)
        self._prior = np.outer(level, level) + SLOPE_DOUBT**2 * np.outer(widths, widths)
        self._prior += np.diag(RUNG_DOUBT**2 * level + 0.5**2 * (1 - level))
        self._fit = KalmanFit(0.3 * widths + 0.5 * (1 - level), self._prior)
        self._drift = LEVEL_DRIFT**2 * np.outer(level, level) + RUNG_DRIFT**2 * np.eye(self._rungs + 1)
        self._warm: set[int] = set()

    def observe(self, rung: int, load: Load, seconds: float) -> None:
        if rung not in self._warm:  # The first step of a new shape may compile kernels.
            self._warm.add(rung)
            return
        x = np.zeros(self._rungs + 1)
        x[rung], x[-1] = 1.0, self._batch_offset(load)
        self._fit.drift(self._drift)
        if not any(self.timings) or not self._fit.observe(x, math.log(seconds)):
            # Take it that every rung has moved alike, and be ready to learn otherwise.
            self._fit.mean[:-1] += math.log(seconds) - self._fit.mean @ x
            self._fit.covariance = self._prior.copy()
            self._fit.observe(x, math.log(seconds))
        self.timings[rung] += 1

    def seconds(self, load: Load) -> Floats:
        """By rung. Until something is timed, only the ratios mean anything."""
        return np.exp(self._fit.mean[:-1] + float(self._fit.mean[-1]) * self._batch_offset(load))

    def doubt(self, rung: int) -> Floats:
        """The variance of the log of each rung's time over this rung's."""
        covariance = self._fit.covariance[:-1, :-1]
        variance: Floats = covariance.diagonal() + covariance[rung, rung] - 2 * covariance[rung]
        return np.maximum(variance, 0.0)

    def _batch_offset(self, load: Load) -> float:
        return math.log(load.batch_size / self._batch_size)
