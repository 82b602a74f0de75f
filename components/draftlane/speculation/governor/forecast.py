"""What the n-gram drafter's next drafts will be worth, and what they will keep the device waiting."""

from collections import deque
from statistics import median_low

import numpy as np

from draftlane.speculation.governor.kalman import Floats
from draftlane.speculation.governor.plan import DraftReport

WINDOWS = np.array([[8.0], [128.0]])
"""In steps. The greater of the two means counts, so a passage that copies is met at once."""
TIMINGS = 5


class Forecast:
    def __init__(self, ceiling: int) -> None:
        self._means = np.zeros((len(WINDOWS), 2 + ceiling))
        self._latest = np.zeros(2 + ceiling)
        self._steps = 0
        self._drafting: deque[float] = deque([0.0], TIMINGS)
        self._preparing: deque[float] = deque([0.0], TIMINGS)

    def observe(self, report: DraftReport) -> None:
        self._preparing.append(report.preparing_seconds)
        if report.outlook is None:
            return
        survival, length, requests = report.outlook
        self._drafting.append(report.drafting_seconds / requests)
        self._latest[:] = 0
        self._latest[:2] = length > 0, length
        self._latest[2 : 2 + len(survival)] = survival
        self._steps += 1
        self._means += (self._latest - self._means) / np.minimum(WINDOWS, self._steps)

    def drafts(self) -> tuple[float, float, Floats]:
        """The share of steps that have one, their mean length, and a request's tokens a step by width."""
        means = self._means.max(axis=0)
        share, length = means[:2].tolist()
        means[1] = 1.0
        return share, length, means[1:].cumsum()

    def drafting_seconds(self, batch_size: int) -> float:
        return batch_size * median_low(self._drafting)

    def preparing_seconds(self) -> float:
        return median_low(self._preparing)
