"""Picks among the eligible lanes, and says why. Pure: the caller supplies time and randomness."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from draftlane.cluster.messages import REPORT_SECONDS, Lane, Pick, Reason, RoutingFeatures, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS, WorkerRegistry
from draftlane.router.score import LaneState, answer_tokens, finish_seconds

MAX_CONVERSATIONS = 100_000
STAY_FACTOR = 2.0
"""A conversation leaves its cached prefix only for a lane that would finish this many times sooner."""
PREDICTION_FACTOR = 4.0
"""The same for a request with a prediction, and the lanes that can use it."""
MEASURE_EVERY = 25
"""Of each kind of request, about one in this many refreshes what is known of a lane that is not chosen."""
REFRESH_SECONDS = REPORT_SECONDS / 2

Estimates = dict[str, float]
"""The expected seconds to finish a request, by name, for the lanes that have been timed."""


@dataclass
class _RouteHistory:
    """For one kind of request to one model: how many were routed, and when each lane last had one."""

    count: int = 0
    last: dict[str, int] = field(default_factory=dict)

    def requests_since(self, lane: Lane) -> float:
        return self.count - self.last.get(lane.name, -math.inf)


class Picker:
    def __init__(self, rng: Random) -> None:
        self._rng = rng
        self._workers: dict[str, WorkerRegistry[WorkerReport]] = {}
        self._states: dict[str, LaneState] = {}
        self._refreshed_at: dict[str, float] = {}
        self._recent: deque[tuple[float, str]] = deque()
        self._unreported: Counter[str] = Counter()
        self._affinity: OrderedDict[int, str] = OrderedDict()
        self._history: dict[tuple[str, str], _RouteHistory] = {}

    def on_report(self, report: WorkerReport, now: float) -> None:
        """Lanes are summed up here, so that a pick costs the same however many workers there are."""
        address = report.lane.address
        workers = self._workers.setdefault(address, WorkerRegistry())
        workers.on_report(report, now)
        if report.leaving or now - self._refreshed_at.get(address, -math.inf) >= REFRESH_SECONDS:
            self._refreshed_at[address] = now
            serving = [worker for worker in workers.live(now) if not worker.health.withdrawn]
            if serving:
                self._states[address] = LaneState.of(serving)
            else:
                self._states.pop(address, None)

    def pick(self, features: RoutingFeatures, lanes: Sequence[Lane], now: float) -> Pick:
        """`lanes` are all eligible. Pass the result to `record`."""
        self._expire(now)
        seconds = self._estimates(features, lanes)
        ranked = sorted(lanes, key=lambda lane: self._rank(lane, seconds))
        chosen, reason = self._choose(features, ranked, seconds)
        order = (chosen.name, *(lane.name for lane in ranked if lane is not chosen))
        return Pick(lanes=order, reason=reason, seconds=seconds)

    def record(self, features: RoutingFeatures, lane: str, now: float) -> None:
        """A request went to `lane`, by this picker's choice or by another's."""
        address = f"{features.model}@{lane}"
        self._expire(now)
        self._recent.append((now, address))
        self._unreported[address] += 1
        history = self._history.setdefault((features.model, features.kind), _RouteHistory())
        history.count += 1
        history.last[lane] = history.count
        if features.conversation is not None:
            self._affinity[features.conversation] = lane
            self._affinity.move_to_end(features.conversation)
            if len(self._affinity) > MAX_CONVERSATIONS:
                self._affinity.popitem(last=False)

    def _choose(
        self, features: RoutingFeatures, ranked: list[Lane], seconds: Estimates
    ) -> tuple[Lane, Reason]:
        """The first rule that has a lane wins."""
        usable = [lane for lane in ranked if lane.address in self._states] or ranked
        usable = [lane for lane in usable if lane.weight != 0] or usable
        plain = [lane for lane in usable if lane.method is None]
        if plain and not features.drafts:
            return plain[0], Reason.OPTED_OUT
        preferred = _for_prediction(features, usable, seconds)
        if lane := self._by_affinity(features, preferred, seconds):
            return lane, Reason.CONVERSATION
        if lane := self._by_weight(usable):
            return lane, Reason.WEIGHT

        competing = [lane for lane in preferred if lane.weight is None] or preferred
        if competing[0].name in seconds and (lane := self._due_for_measuring(features, competing)):
            return lane, Reason.MEASURING
        best = competing[0]
        if len(preferred) < len(usable):
            return best, Reason.PREDICTION
        return best, Reason.FASTEST if best.name in seconds else Reason.IDLEST

    def _by_affinity(self, features: RoutingFeatures, lanes: list[Lane], seconds: Estimates) -> Lane | None:
        if features.conversation is None or not features.continues:
            return None
        previous = self._affinity.get(features.conversation)
        soonest = min(seconds.get(lane.name, math.inf) for lane in lanes)
        for lane in lanes:
            if lane.name == previous and seconds.get(lane.name, 0) <= STAY_FACTOR * soonest:
                return lane
        return None

    def _by_weight(self, lanes: list[Lane]) -> Lane | None:
        """A lane with a weight gets that share, no more and no less. The others compete for the rest."""
        total = sum(lane.weight or 0 for lane in lanes)
        if any(lane.weight is None for lane in lanes):
            total = max(total, 1)
        draw = self._rng.random() * total
        for lane in lanes:
            draw -= lane.weight or 0
            if draw < 0:
                return lane
        return None

    def _due_for_measuring(self, features: RoutingFeatures, competing: list[Lane]) -> Lane | None:
        best, *others = competing
        if untried := [lane for lane in others if self._is_untried(lane)]:
            return untried[0]
        history = self._history.get((features.model, features.kind), _RouteHistory())
        if not others or best.name not in history.last or features.continues:
            return None
        stalest = max(others, key=history.requests_since)
        return stalest if history.requests_since(stalest) >= MEASURE_EVERY * len(competing) else None

    def _is_untried(self, lane: Lane) -> bool:
        """It has never been timed, and has no request that will time it."""
        state = self._states.get(lane.address)
        return bool(state and not state.latency.steps and not state.requests + self._unreported[lane.address])

    def _estimates(self, features: RoutingFeatures, lanes: Sequence[Lane]) -> Estimates:
        reporting = [lane for lane in lanes if lane.address in self._states]
        tokens = answer_tokens(features, [self._states[lane.address] for lane in reporting])
        estimates = {}
        for lane in reporting:
            state, unreported = self._states[lane.address], self._unreported[lane.address]
            seconds = finish_seconds(state, features.kind, tokens, unreported)
            if seconds is not None:
                estimates[lane.name] = seconds
        return estimates

    def _rank(self, lane: Lane, seconds: Estimates) -> tuple[bool, float, float, bool]:
        """By expected finish. Lanes that have never been timed follow, by load, those that draft first."""
        state = self._states.get(lane.address)
        load = (state.requests + self._unreported[lane.address]) / state.workers if state else math.inf
        return lane.weight == 0, seconds.get(lane.name, math.inf), load, lane.method is None

    def _expire(self, now: float) -> None:
        """Forget silent lanes, and requests that have by now, on average, reached a lane's summary."""
        silent = [address for address, at in self._refreshed_at.items() if at < now - SILENCE_SECONDS]
        for address in silent:
            del self._refreshed_at[address], self._workers[address]
            self._states.pop(address, None)
        while self._recent and self._recent[0][0] < now - (REPORT_SECONDS + REFRESH_SECONDS) / 2:
            _, address = self._recent.popleft()
            self._unreported[address] -= 1


def _for_prediction(features: RoutingFeatures, lanes: list[Lane], seconds: Estimates) -> list[Lane]:
    """Drops the unweighted lanes that would ignore a prediction, if one that uses it is fast enough."""
    if not features.has_prediction or not features.drafts:
        return lanes
    competing = [lane for lane in lanes if lane.weight is None]
    soonest = min((seconds.get(lane.name, math.inf) for lane in competing), default=math.inf)
    able = [lane for lane in competing if lane.uses_prediction]
    if not any(seconds.get(lane.name, 0) <= PREDICTION_FACTOR * soonest for lane in able):
        return lanes
    return [lane for lane in lanes if lane.uses_prediction or lane.weight is not None]
