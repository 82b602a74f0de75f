"""How many tokens a step yields for a request, at each candidate depth."""

from collections.abc import Sequence

import numpy as np

from draftlane.speculation.governor.acceptance import Acceptance
from draftlane.speculation.governor.kalman import Floats

DEPARTURE_WINDOW = 2048
"""In steps."""
DEPARTURE_PRIOR = 160.0
"""How many verified drafts it takes to half believe that an arm departs from the pooled acceptance."""
DRAFT_VARIANCE = 0.25
"""Of one draft's yield over the expected."""

# A two-sided CUSUM test (Page, 1954) on the same ratio.
TOLERANCE = 0.15
ALARM = 12.0
KEPT_TRIALS = 8.0


class Yields:
    """Acceptance is pooled over the arms, and each arm has a correction of its own.

    The correction is for block drafters, whose early positions get worse as the block grows. When yields
    stray far from what was expected, the workload has changed, and the old evidence is dropped.
    """

    def __init__(self, depths: Sequence[int]) -> None:
        self.acceptance = Acceptance(depths[-1])
        self._depths = list(depths)
        self._pooled = self.acceptance.tokens_per_step()[self._depths]
        self._excess = np.zeros(len(depths))
        self._drafts = np.zeros(len(depths))
        self._above = self._below = 0.0

    def observe(self, arm: int | None, drafted: Sequence[int], accepted: Sequence[int]) -> bool:
        """One step. Returns True if it showed that the workload has changed."""
        count = len(accepted)
        changed = False
        if arm is not None and count and sum(drafted) == count * self._depths[arm]:
            excess = float((count + sum(accepted)) / self._pooled[arm]) - count
            self._excess[arm] += excess
            self._drafts[arm] += count
            self._above = max(0.0, self._above + excess - TOLERANCE * count)
            self._below = max(0.0, self._below - excess - TOLERANCE * count)
            changed = max(self._above, self._below) > ALARM
        if changed:
            self.acceptance.forget(keep=KEPT_TRIALS)
            self._excess[:] = self._drafts[:] = self._above = self._below = 0.0
        self.acceptance.observe(drafted, accepted)
        if changed:
            self.refresh(steps=0)
        return changed

    def refresh(self, steps: int) -> None:
        """Brings `expected` up to date, `steps` after the last time."""
        fade = 1 - steps / DEPARTURE_WINDOW
        self._excess *= fade
        self._drafts *= fade
        self._pooled = self.acceptance.tokens_per_step()[self._depths]

    def expected(self) -> Floats:
        return self._pooled * self._correction()

    def upper_bound(self, width: float) -> Floats:
        return self.acceptance.tokens_per_step(width)[self._depths] * self._correction()

    def variance(self) -> Floats:
        """The variance of the log of each arm's correction."""
        return DRAFT_VARIANCE / (self._drafts + DEPARTURE_PRIOR)

    def _correction(self) -> Floats:
        return 1 + self._excess / (self._drafts + DEPARTURE_PRIOR)
