"""Picks among the eligible lanes, and says why. Pure: the caller supplies time and chance."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from draftlane.cluster.messages import REPORT_SECONDS, Lane, Pick, Reason, RoutingFeatures, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS, WorkerRegistry
from draftlane.router.score import LaneState, answer_tokens, finish_seconds

CONVERSATIONS = 100_000
STAY_FACTOR = 2.0
"""A conversation leaves its cached prefix only for a lane that would finish this many times sooner."""
MEASURE_EVERY = 25
"""Of each kind of request, about one in this many refreshes what is known of a lane that is not chosen."""
REFRESH_SECONDS = REPORT_SECONDS / 2


@dataclass
class _Turns:
    """For one kind of request to one model: how many were routed, and when each lane last had one."""

    count: int = 0
    last: dict[str, int] = field(default_factory=dict)


class Picker:
    def __init__(self, chance: Random) -> None:
        self._chance = chance
        self._lanes: dict[str, WorkerRegistry[WorkerReport]] = {}
        self._states: dict[str, LaneState] = {}
        self._refreshed: dict[str, float] = {}
        self._recent: deque[tuple[float, str]] = deque()
        self._unreported: Counter[str] = Counter()
        self._homes: OrderedDict[int, str] = OrderedDict()
        self._turns: dict[tuple[str, str], _Turns] = {}

    def hear(self, report: WorkerReport, now: float) -> None:
        """Lanes are summed up here, so that a pick costs the same however many workers there are."""
        address = report.lane.address
        lane = self._lanes.setdefault(address, WorkerRegistry())
        lane.on_report(report, now)
        if report.leaving or now - self._refreshed.get(address, -math.inf) >= REFRESH_SECONDS:
            self._refreshed[address] = now
            self._states.pop(address, None)
            if serving := [each for each in lane.live(now) if not each.health.withdrawn]:
                self._states[address] = LaneState.of(serving)

    def pick(self, needs: RoutingFeatures, lanes: Sequence[Lane], now: float) -> Pick:
        """`lanes` are all eligible. Pass the result to `note`."""
        self._expire(now)
        seconds = self._estimates(needs, lanes)
        ranked = sorted(lanes, key=lambda lane: self._rank(lane, seconds))
        chosen, reason = self._choose(needs, ranked, seconds)
        order = (chosen.name, *(lane.name for lane in ranked if lane is not chosen))
        return Pick(lanes=order, reason=reason, seconds=seconds)

    def note(self, needs: RoutingFeatures, lane: str, now: float) -> None:
        """A request went to `lane`, by this picker's choice or by another's."""
        address = f"{needs.model}@{lane}"
        self._expire(now)
        self._recent.append((now, address))
        self._unreported[address] += 1
        turns = self._turns.setdefault((needs.model, needs.kind), _Turns())
        turns.count += 1
        turns.last[lane] = turns.count
        if needs.conversation is not None:
            self._homes[needs.conversation] = lane
            self._homes.move_to_end(needs.conversation)
            if len(self._homes) > CONVERSATIONS:
                self._homes.popitem(last=False)

    def _choose(
        self, needs: RoutingFeatures, ranked: list[Lane], seconds: dict[str, float]
    ) -> tuple[Lane, Reason]:
        usable = [lane for lane in ranked if lane.address in self._states] or ranked
        usable = [lane for lane in usable if lane.weight != 0] or usable
        if not needs.drafts and (plain := [lane for lane in usable if lane.method is None]):
            return plain[0], Reason.OPTED_OUT

        home = self._homes.get(needs.conversation) if needs.conversation and needs.continues else None
        best = min(seconds.get(lane.name, math.inf) for lane in usable)
        for lane in usable:
            if lane.name == home and seconds.get(lane.name, 0) <= STAY_FACTOR * best:
                return lane, Reason.CONVERSATION

        # A lane with a weight gets that share, no more and no less. The others compete for the rest.
        competing = [lane for lane in usable if lane.weight is None]
        shares = sum(lane.weight or 0 for lane in usable)
        draw = self._chance.random() * (max(shares, 1) if competing else shares)
        for lane in usable:
            if (draw := draw - (lane.weight or 0)) < 0:
                return lane, Reason.WEIGHT
        best_lane, *others = competing or usable

        turns = self._turns.get((needs.model, needs.kind), _Turns())
        if others and best_lane.name in turns.last and not needs.continues:
            neglected = min(others, key=lambda lane: turns.last.get(lane.name, -math.inf))
            if turns.count - turns.last.get(neglected.name, -math.inf) >= MEASURE_EVERY * len(competing):
                return neglected, Reason.MEASURING
        return best_lane, Reason.FASTEST if best_lane.name in seconds else Reason.IDLEST

    def _estimates(self, needs: RoutingFeatures, lanes: Sequence[Lane]) -> dict[str, float]:
        heard = [(lane, state) for lane in lanes if (state := self._states.get(lane.address))]
        tokens = answer_tokens(needs, [state for _, state in heard])
        return {
            lane.name: seconds
            for lane, state in heard
            if (seconds := finish_seconds(state, needs.kind, tokens, self._unreported[lane.address]))
            is not None
        }

    def _rank(self, lane: Lane, seconds: dict[str, float]) -> tuple[bool, float, float, bool]:
        """By expected finish. Lanes that have never been timed follow, by load, those that draft first."""
        state = self._states.get(lane.address)
        load = (state.requests + self._unreported[lane.address]) / state.workers if state else math.inf
        return lane.weight == 0, seconds.get(lane.name, math.inf), load, lane.method is None

    def _expire(self, now: float) -> None:
        """Forget silent lanes, and requests that have by now, on average, reached a lane's summary."""
        for address in [each for each, heard in self._refreshed.items() if heard < now - SILENCE_SECONDS]:
            del self._refreshed[address], self._lanes[address]
            self._states.pop(address, None)
        while self._recent and self._recent[0][0] < now - (REPORT_SECONDS + REFRESH_SECONDS) / 2:
            self._unreported[self._recent.popleft()[1]] -= 1
