"""A UCB bandit over candidate depths, for drafts that cost time and are judged only if verified.

Each arm is one depth for the whole batch, and its reward is tokens per second. Each step goes:

    depth = bandit.choose(load, policy)
    bandit.observe(load, depth, seconds, drafted, accepted, prefill_seconds)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftlane.speculation.depth import DepthEstimate, DepthPolicy, GovernorState
from draftlane.speculation.governor.depth_cost import DepthCost
from draftlane.speculation.governor.kalman import Floats
from draftlane.speculation.governor.load import BucketTracker, Load, LoadBucket, distance
from draftlane.speculation.governor.modes import Mode, depth_limit
from draftlane.speculation.governor.yields import Yields

ROUND = 4
"""Timed steps between decisions, and so the length of a probe."""
MAX_ROUND_STEPS = 16
"""A round ends after this many steps even if they could not be timed."""
MARGIN = 0.01
"""A challenger must be better by this share, and by a standard error, to replace the best arm."""
UCB_WIDTH = 2.0
"""An arm is worth a probe if it would win with this many standard errors in its favour."""
PROBE_SHARE = 0.01
"""The share of throughput that probes may cost in the long run."""
MIN_REGRET = 0.08
"""A probe is charged at least this share of each step, so that near ties do not make the depth wander."""
PROBE_SAVINGS = 16.0
"""How many steps' worth of that allowance a bucket starts with, and can save up."""


@dataclass
class _BanditState:
    """The arms compete afresh in each load bucket."""

    cost: DepthCost
    best_arm: int
    allowance: float = PROBE_SAVINGS


class DepthBandit:
    def __init__(self, depths: Sequence[int], start_depth: int) -> None:
        self.depths = tuple(sorted(depths))
        self._yields = Yields(self.depths)
        self._arm_of = {depth: arm for arm, depth in enumerate(self.depths)}
        self._start = self._arm_below(start_depth)
        self._states: dict[LoadBucket, _BanditState] = {}
        self._bucket = BucketTracker()
        self.free_tokens = 0.0
        """What lookups add to a request's step at any depth. They make the model worth less."""

        self._arm = self._start
        self._decided_for: tuple[LoadBucket, int] | None = None
        self._regret = 0.0
        self._steps = self._timed = 0

    def choose(self, load: Load, policy: DepthPolicy) -> int:
        """The depth to draft next. Call it once a step."""
        limit = depth_limit(policy, self.depths[-1])
        if policy.depth is not None or limit < self.depths[0]:
            return limit
        state = self._state_for(load)
        situation = (self._bucket(load), self._arm_below(limit))
        if situation != self._decided_for or self._timed >= ROUND or self._steps >= MAX_ROUND_STEPS:
            self._decided_for = situation
            self._decide(state, load, top=situation[1])
        self._steps += 1
        state.allowance = min(state.allowance + PROBE_SHARE - self._regret, PROBE_SAVINGS)
        return self.depths[self._arm]

    def observe(
        self,
        load: Load,
        depth: int,
        seconds: float | None,
        drafted: Sequence[int],
        accepted: Sequence[int],
        prefill_seconds: float = 0.0,
        *,
        is_partial: bool = False,
    ) -> None:
        """A finished step that verified drafts of `depth`, with the counts of each request that had one.

        The times are those of a `StepTime`. Counts that are partial end where the outcome is no longer known.
        """
        arm = self._arm_of.get(depth)
        if self._yields.observe(None if is_partial else arm, drafted, accepted):
            state = self._state_for(load)
            state.allowance = max(state.allowance, PROBE_SAVINGS / 4)
        if arm is not None and seconds:
            self._state_for(load).cost.observe(arm, load, seconds, prefill_seconds)
            self._timed += arm == self._arm

    def settled_depth(self, load: Load) -> int:
        """The depth that it runs at under this load when it is not probing."""
        return self.depths[self._state_for(load).best_arm]

    def expected_accepted(self, depth: int) -> float:
        """Draft tokens that one request is expected to accept in a step at this depth."""
        return float(self._yields.expected()[self._arm_below(depth)]) - 1

    def state(self, load: Load) -> GovernorState:
        """Before any policy: see `under_policy`."""
        return GovernorState(
            mode=Mode.UNIFORM,
            reason="The engine runs each step at one depth.",
            depth=self.settled_depth(load),
            ceiling=self.depths[-1],
            batch_size=load.batch_size,
            acceptance=self._yields.acceptance.by_position(),
            estimates=self._estimates(load),
        )

    def _estimates(self, load: Load) -> tuple[DepthEstimate, ...]:
        cost = self._state_for(load).cost
        known = [True, *(share is not None for share in self._yields.acceptance.by_position())]
        tokens = self._yields.upper_bound(width=0.0)
        return tuple(
            DepthEstimate(depth, count if known[depth] else None, seconds if timings else None)
            for depth, count, seconds, timings in zip(
                self.depths, tokens.tolist(), cost.seconds(load).tolist(), cost.timings, strict=True
            )
        )

    def _decide(self, state: _BanditState, load: Load, top: int) -> None:
        """Replaces the best arm if it is beaten, then runs either it or the most promising probe."""
        self._yields.refresh(self._steps)
        self._steps = self._timed = 0
        after_probe, self._regret = self._regret > 0, 0.0
        self._arm = state.best_arm = min(state.best_arm, top)
        if state.cost.timings[state.best_arm] < ROUND - 1:
            return

        seconds = state.cost.seconds(load)
        rates = np.log(_batch_yield(self._yields.expected() + self.free_tokens, load) / seconds)
        proven = rates - self._standard_error(state) - MARGIN
        proven[np.array(state.cost.timings) == 0] = -np.inf
        challenger = int(proven[: top + 1].argmax())
        if proven[challenger] > rates[state.best_arm]:
            self._arm = state.best_arm = challenger

        # Probes alternate with the best arm, or a drift in the machine's speed would pass for a difference.
        if state.allowance > 0 and not after_probe:
            hoped = self._yields.upper_bound(UCB_WIDTH) + self.free_tokens
            ucb = np.log(_batch_yield(hoped, load) / seconds)
            ucb += UCB_WIDTH * self._standard_error(state)
            ucb[state.best_arm] += MARGIN
            self._arm = self._next_probe(state, load, ucb[: top + 1])
            if self._arm != state.best_arm:
                self._regret = max(MIN_REGRET, float(np.expm1(rates[state.best_arm] - rates[self._arm])))

    def _next_probe(self, state: _BanditState, load: Load, ucb: Floats) -> int:
        """The arm with the highest UCB, among those at most two beyond the ones already timed.

        Beside a request that has opted out, depth 0 may be far faster than its neighbours suggest.
        """
        timed = np.flatnonzero(state.cost.timings)
        first = 0 if load.opted_out else max(0, int(timed[0]) - 2)
        return first + int(ucb[first : int(timed[-1]) + 3].argmax())

    def _standard_error(self, state: _BanditState) -> Floats:
        """The standard error of each arm's log rate over the best arm's."""
        variance = state.cost.variance(state.best_arm) + self._yields.variance()
        variance[state.best_arm] = 0.0
        return np.sqrt(variance)

    def _state_for(self, load: Load) -> _BanditState:
        bucket = self._bucket(load)
        if bucket not in self._states:
            nearest = min(self._states, key=lambda other: distance(bucket, other), default=None)
            best_arm = self._start if nearest is None else self._states[nearest].best_arm
            self._states[bucket] = _BanditState(DepthCost(self.depths, load), best_arm)
        return self._states[bucket]

    def _arm_below(self, depth: int) -> int:
        return max(0, sum(each <= depth for each in self.depths) - 1)


def _batch_yield(tokens: Floats, load: Load) -> Floats:
    """Tokens a step for the mean request. One that has opted out pays for its neighbours' drafts."""
    return 1 + (tokens - 1) * (1 - load.opted_out / load.batch_size)
