"""What a step costs when every request has its own depth."""

from typing import NamedTuple

import numpy as np

from draftlane.speculation.governor.kalman import Floats, KalmanFit
from draftlane.speculation.governor.load import BucketTracker, Load, LoadBucket, distance

# Standard deviations per step, as shares. They say how fast things may change, not what any machine is like.
SPEED_DRIFT = 0.01
STEP_DRIFT = 0.002
TOKEN_DRIFT = 0.02
LEAST_PATIENCE, MOST_PATIENCE = 16, 256
"""A price too high to be paid is never measured, so it falls to 0 over this many steps that verify nothing.
It falls half as fast after each trial that confirms it."""
BASELINE_EVERY = 256
"""In timed steps. The first few come sooner."""
STALLED = 1.5
"""A step is taken for a stall if it lasts this many times as long as the fit can explain."""
MOST_STALLS = 12.0
CALM_STEPS_PER_STALL = 2
"""One slow step is ignored for each so many calm ones of its kind, with drafts or without. Any others are
real costs, such as those of leaving a full graph."""
SETTLING = 4
"""The prices are a guess until this many steps that verified something have been timed, or twice as
many in a row that did not."""


class Prices(NamedTuple):
    """In seconds."""

    step: float
    """A step that verifies nothing."""
    entry: float
    """Verifying at all: a rejection sampler, and perhaps slower kernels for the whole batch."""
    token: float
    """Each token verified."""

    def seconds(self, verified: float) -> float:
        return self.step + self.entry * min(verified, 1) + self.token * verified


class TokenCost:
    """A straight line for each load bucket, so it is the tangent to the true curve where the engine runs."""

    def __init__(self) -> None:
        self.bucket = BucketTracker()
        self._lines: dict[LoadBucket, _Line] = {}
        self._warm: set[tuple[LoadBucket, bool]] = set()
        self.abstained = 0
        """How many timed steps in a row have verified nothing."""
        self._patience = LEAST_PATIENCE
        self._verifications = 0

    @property
    def is_settled(self) -> bool:
        return max(self._verifications, self.abstained // 2) >= SETTLING

    def observe(
        self, load: Load, verified: int, drafter_depth: int, seconds: float, prefill_seconds: float = 0.0
    ) -> None:
        """`verified` counts the batch's draft tokens. `drafter_depth` is 0 if drafting is free."""
        if verified:
            patience = 2 * self._patience if self.abstained else self._patience // 2
            self._patience = min(max(patience, LEAST_PATIENCE), MOST_PATIENCE)
        self.abstained = 0 if verified else self.abstained + 1
        self._verifications += verified > 0
        bucket = self.bucket(load)
        if (bucket, verified > 0) not in self._warm:  # The first step of a new kind may compile kernels.
            self._warm.add((bucket, verified > 0))
            return
        seconds -= prefill_seconds
        line = self._lines.get(bucket)
        if line and line.observe(load.batch_size, verified, drafter_depth, seconds, prefill_seconds):
            return
        known = None if line else self.prices(load, drafter_depth)
        line = self._lines[bucket] = _Line(load.batch_size, verified, drafter_depth, seconds, known)
        line.observe(load.batch_size, verified, drafter_depth, seconds, prefill_seconds)

    def wants_baseline(self, load: Load) -> bool:
        """Whether the next step should verify nothing: only such steps show what verifying at all costs."""
        line = self._lines.get(self.bucket(load))
        if line is None or line.since_baseline < min(BASELINE_EVERY, 8 << min(line.baselines, 8)):
            return False
        line.since_baseline = 0
        return True

    def prices(self, load: Load, drafter_depth: int) -> Prices | None:
        """From the nearest bucket that has been timed. None if there is none."""
        bucket = self.bucket(load)
        if bucket in self._lines:
            return self._lines[bucket].prices(load.batch_size, drafter_depth)
        if not self._lines:
            return None
        line = self._lines[min(self._lines, key=lambda other: distance(bucket, other))]
        step, entry, token = line.prices(line.batch_size, drafter_depth)
        growth = load.batch_size / line.batch_size
        step = max(step + token * (load.batch_size - line.batch_size), step * min(growth, 1.0))
        return Prices(step, entry, token)

    def optimistic_prices(self, load: Load, drafter_depth: int) -> Prices | None:
        """The prices to decide by: verification is marked down for as long as none has been timed."""
        prices = self.prices(load, drafter_depth)
        if prices is None:
            return None
        discount = max(1 - self.abstained / self._patience, 0.0)
        return Prices(prices.step, prices.entry * discount, prices.token * discount)


class _Line:
    """Seconds = base + per request + entry + per token verified + per position drafted.

    A stall only ever adds time. So a slow step is doubted, and a fast one shows that the fit was misled.
    """

    def __init__(
        self, batch_size: int, verified: int, drafter_depth: int, seconds: float, known: Prices | None
    ) -> None:
        self.batch_size = batch_size
        self._drafter_depth = drafter_depth
        dearest = seconds / (batch_size + verified)
        token = min(known.token, dearest) if known else dearest / 4
        entry = min(known.entry, seconds / 4) if known else 0.0
        position = seconds / (drafter_depth + 1)
        base = seconds - token * verified - entry * (verified > 0)
        mean = np.array([base, token, entry, token, position / 4 if drafter_depth else 0.0])
        std = np.array([seconds, seconds / batch_size / 2, seconds / 4, dearest / 2, position / 2])
        self._fit = KalmanFit(mean, np.diag(std**2))
        self._typical = seconds
        self._excusable = {False: 0.0, True: 0.0}
        """How many stalls would be ignored, in steps without drafts and with them."""
        self.baselines = self.since_baseline = 0

    def observe(
        self, batch_size: int, verified: int, drafter_depth: int, seconds: float, prefill_seconds: float
    ) -> bool:
        """`seconds` is without the prefill, but has its noise. False if the line must be fitted anew."""
        x = self._features(batch_size, verified, drafter_depth)
        mean = self._fit.mean
        expected = max(float(mean @ x), seconds / 100)
        whole, deviation = seconds + prefill_seconds, self._fit.deviation(x)
        if STALLED * whole < expected + prefill_seconds - 2 * deviation:
            return False
        excusable = self._excusable[verified > 0]
        if whole < STALLED * (expected + prefill_seconds + deviation):
            self._excusable[verified > 0] = min(excusable + 1 / CALM_STEPS_PER_STALL, MOST_STALLS)
        elif excusable >= 1:
            self._excusable[verified > 0] -= 1
            return True
        else:
            self._fit.drift(np.diag([1.0, 0.0, verified > 0, 0.0, 0.0]) * (seconds - expected) ** 2)

        token = max(abs(mean[3]), expected / (batch_size + verified) / 100)
        drift: Floats = SPEED_DRIFT**2 * mean[:, None] * mean
        drift[0, 0] += (STEP_DRIFT * expected) ** 2
        drift[2, 2] += (STEP_DRIFT * expected) ** 2 + (TOKEN_DRIFT * mean[2]) ** 2
        drift[3, 3] += (TOKEN_DRIFT * token) ** 2
        self._fit.drift(drift)
        if not self._fit.observe(x, seconds, unit=expected + prefill_seconds):
            return False
        self._fit.keep_positive([2, 3])
        self._typical = min(seconds, expected)
        self.baselines += not verified
        self.since_baseline = self.since_baseline + 1 if verified else 0
        return True

    def prices(self, batch_size: int, drafter_depth: int) -> Prices:
        step = float(self._fit.mean @ self._features(batch_size, 0, drafter_depth))
        entry, token = np.maximum(self._fit.mean[2:4], 0.0).tolist()
        return Prices(max(step, self._typical / 100), entry, token)

    def _features(self, batch_size: int, verified: int, drafter_depth: int) -> Floats:
        deeper = drafter_depth - self._drafter_depth
        return np.array([1.0, batch_size - self.batch_size, verified > 0, verified, deeper])
