"""How far drafts get, by position."""

from collections.abc import Sequence

import numpy as np

from draftlane.speculation.governor.kalman import Floats

WINDOW = 256
"""Steps over which evidence fades."""
PRIOR_TRIALS = 4.0
"""How many trials the guess "like the position before" is worth."""


class Acceptance:
    """For each position, the chance that it is accepted given that those before it were.

    A position is tried only if it was drafted and everything before it was accepted. Otherwise the step
    says nothing about it, so shallow drafts do not make deep positions look bad.
    """

    def __init__(self, ceiling: int) -> None:
        self._ceiling = ceiling
        self._passed = np.zeros(ceiling)
        self._tried = np.zeros(ceiling)

    def observe(self, drafted: Sequence[int], accepted: Sequence[int]) -> None:
        """One step: for each request, how many tokens were verified and how many of them were accepted."""
        self._passed *= 1 - 1 / WINDOW
        self._tried *= 1 - 1 / WINDOW
        reached = np.array(accepted, dtype=np.intp)
        rejected_at = reached[reached < np.array(drafted, dtype=np.intp)]
        passed = np.bincount(reached, minlength=self._ceiling + 1)[:0:-1].cumsum()[::-1]
        self._passed += passed
        self._tried += passed + np.bincount(rejected_at, minlength=self._ceiling)

    def forget(self, keep: float) -> None:
        """Leaves no position with more than `keep` trials."""
        share = keep / np.maximum(self._tried, keep)
        self._passed *= share
        self._tried *= share

    def tokens_per_step(self, width: float = 0.0) -> Floats:
        """Indexed by depth, and raised by `width` standard errors.

        The errors of the positions add in quadrature. An upper bound at each one would make the deepest
        draft look worth a probe for as long as its last positions are rarely reached.
        """
        bounds, tokens = [1.0], 1.0
        chance, survival = 0.5, 1.0
        # A position's relative error applies to all the tokens from it on. These are sums over the positions
        # so far, of its variance times that many tokens to the power of 0, 1 and 2.
        weight = moment = variance = 0.0
        for passed, tried in zip(self._passed.tolist(), self._tried.tolist(), strict=True):
            chance = (passed + PRIOR_TRIALS * chance) / (tried + PRIOR_TRIALS)
            survival *= chance
            tokens += survival
            weight += 0.25 / (tried + 1) / chance**2
            variance += survival * (2 * moment + survival * weight)
            moment += survival * weight
            bounds.append(tokens + width * variance**0.5)
        return np.array(bounds)

    def by_position(self) -> tuple[float | None, ...]:
        """The chance of getting at least that far. None from the first position not tried lately."""
        shares: list[float | None] = []
        survival = 1.0
        for passed, tried in zip(self._passed.tolist(), self._tried.tolist(), strict=True):
            if tried < 0.5:
                break
            survival *= passed / tried
            shares.append(survival)
        return (*shares, *[None] * (self._ceiling - len(shares)))
