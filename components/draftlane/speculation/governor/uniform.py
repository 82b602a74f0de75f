"""One depth for the whole batch, from a ladder: for drafts that cost time, and are judged only if verified.

Each step goes:

    depth = governor.choose(load, policy)
    governor.observe(load, depth, seconds, drafted, accepted)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftlane.speculation.depth import DepthEstimate, DepthPolicy, GovernorState
from draftlane.speculation.governor.kalman import Floats
from draftlane.speculation.governor.ladder_cost import LadderCost
from draftlane.speculation.governor.load import Cell, CellTracker, Load, distance
from draftlane.speculation.governor.modes import Mode, depth_limit
from draftlane.speculation.governor.yields import Yields

ROUND = 4
"""Timed steps between decisions, and so the length of a probe."""
PATIENCE = 16
"""A round ends after this many steps even if prefills kept them from being timed."""
MARGIN = 0.01
"""A challenger must be better by this share, and by a standard error, to replace the incumbent."""
OPTIMISM = 2.0
"""A rung is worth a probe if it would win with this many standard errors in its favour."""
PROBE_SHARE = 0.01
"""The share of throughput that probes may cost in the long run."""
MIN_REGRET = 0.08
"""A probe is charged at least this share of each step, so that near ties do not make the depth wander."""
PROBE_SAVINGS = 16.0
"""How many steps' worth of that allowance a cell starts with, and can save up."""


@dataclass
class _Contest:
    """The rungs compete afresh in each cell of load."""

    cost: LadderCost
    incumbent: int
    allowance: float = PROBE_SAVINGS


class UniformGovernor:
    def __init__(self, depths: Sequence[int], start_depth: int | None = None) -> None:
        """With no `start_depth` it starts in the middle of the ladder."""
        self.depths = tuple(sorted(depths))
        self._yields = Yields(self.depths)
        self._rung_of = {depth: rung for rung, depth in enumerate(self.depths)}
        self._start = len(self.depths) // 2 if start_depth is None else self._rung_below(start_depth)
        self._contests: dict[Cell, _Contest] = {}
        self._cell = CellTracker()

        self._rung = self._start
        self._decided_for: tuple[Cell, int] | None = None
        self._regret = 0.0
        self._steps = self._timed = 0

    def choose(self, load: Load, policy: DepthPolicy) -> int:
        """The depth to draft next. Call it once a step."""
        limit = depth_limit(policy, self.depths[-1])
        if policy.depth is not None or limit < self.depths[0]:
            return limit
        contest = self._contest(load)
        situation = (self._cell(load), self._rung_below(limit))
        if situation != self._decided_for or self._timed >= ROUND or self._steps >= PATIENCE:
            self._decided_for = situation
            self._decide(contest, load, top=situation[1])
        self._steps += 1
        contest.allowance = min(contest.allowance + PROBE_SHARE - self._regret, PROBE_SAVINGS)
        return self.depths[self._rung]

    def observe(
        self, load: Load, depth: int, seconds: float | None, drafted: Sequence[int], accepted: Sequence[int]
    ) -> None:
        """A finished step that verified drafts of `depth`, with the counts of each request that had one.

        `seconds` is None if the step did other work too: a prefill, or drafting to another depth.
        """
        rung = self._rung_of.get(depth)
        if self._yields.observe(rung, drafted, accepted):
            contest = self._contest(load)
            contest.allowance = max(contest.allowance, PROBE_SAVINGS / 4)
        if rung is not None and seconds:
            self._contest(load).cost.observe(rung, load, seconds)
            self._timed += rung == self._rung

    def settled_depth(self, load: Load) -> int:
        """The depth that it runs at under this load when it is not probing."""
        return self.depths[self._contest(load).incumbent]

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
        cost = self._contest(load).cost
        known = [True, *(share is not None for share in self._yields.acceptance.by_position())]
        tokens = self._yields.hoped_for(optimism=0.0)
        return tuple(
            DepthEstimate(depth, count if known[depth] else None, seconds if timings else None)
            for depth, count, seconds, timings in zip(
                self.depths, tokens.tolist(), cost.seconds(load).tolist(), cost.timings, strict=True
            )
        )

    def _decide(self, contest: _Contest, load: Load, top: int) -> None:
        """Replaces the incumbent if it is beaten, then runs either it or the most promising probe."""
        self._yields.refresh(self._steps)
        self._steps = self._timed = 0
        after_probe, self._regret = self._regret > 0, 0.0
        self._rung = contest.incumbent = min(contest.incumbent, top)
        if contest.cost.timings[contest.incumbent] < ROUND - 1:
            return

        seconds = contest.cost.seconds(load)
        rates = np.log(self._yields.expected() / seconds)
        proven = rates - self._doubt(contest) - MARGIN
        proven[np.array(contest.cost.timings) == 0] = -np.inf
        challenger = int(proven[: top + 1].argmax())
        if proven[challenger] > rates[contest.incumbent]:
            self._rung = contest.incumbent = challenger

        # Probes alternate with the incumbent, or a drift in the machine's speed would pass for a difference.
        if contest.allowance > 0 and not after_probe:
            hopes = np.log(self._yields.hoped_for(OPTIMISM) / seconds) + OPTIMISM * self._doubt(contest)
            hopes[contest.incumbent] += MARGIN
            self._rung = self._next_probe(contest, hopes[: top + 1])
            if self._rung != contest.incumbent:
                self._regret = max(MIN_REGRET, float(np.expm1(rates[contest.incumbent] - rates[self._rung])))

    def _next_probe(self, contest: _Contest, hopes: Floats) -> int:
        """The most hopeful rung, among those at most two beyond the ones already timed."""
        timed = np.flatnonzero(contest.cost.timings)
        first = max(0, int(timed[0]) - 2)
        return first + int(hopes[first : int(timed[-1]) + 3].argmax())

    def _doubt(self, contest: _Contest) -> Floats:
        """The standard error of each rung's log rate over the incumbent's."""
        variance = contest.cost.doubt(contest.incumbent) + self._yields.doubt()
        variance[contest.incumbent] = 0.0
        return np.sqrt(variance)

    def _contest(self, load: Load) -> _Contest:
        cell = self._cell(load)
        if cell not in self._contests:
            nearest = min(self._contests, key=lambda other: distance(cell, other), default=None)
            incumbent = self._start if nearest is None else self._contests[nearest].incumbent
            self._contests[cell] = _Contest(LadderCost(self.depths, load), incumbent)
        return self._contests[cell]

    def _rung_below(self, depth: int) -> int:
        return max(0, sum(rung <= depth for rung in self.depths) - 1)
