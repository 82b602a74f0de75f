"""Gets each request a lane: from the router if it answers in time, else by the same rules here."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import (
    ALL_REPORTS,
    PICKS,
    ROUTED,
    Lane,
    Pick,
    PickRequest,
    Reason,
    Routed,
    RoutingFeatures,
    WorkerReport,
)
from draftlane.frontend.http.errors import ApiError
from draftlane.router.filter import NoLane, eligible
from draftlane.router.pick import Picker

ROUTER_SECONDS = 0.05

RouteCounts = Counter[tuple[str, str, str]]
"""By model, lane and reason."""


@dataclass(frozen=True)
class Route:
    lanes: Sequence[Lane]
    """Those that can run the request, the chosen one first."""
    reason: Reason
    header: str
    has_rivals: bool = True
    """The model has other lanes, so the routers should hear where the request goes."""

    @property
    def acceptable(self) -> Sequence[Lane]:
        """If the first was chosen for its speed alone, another that has room beats waiting for it."""
        first, *others = self.lanes
        if self.reason not in (Reason.FASTEST, Reason.IDLEST, Reason.MEASURING):
            return [first]
        return [first, *(lane for lane in others if lane.weight is None)]


class Dispatcher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._fallback = Picker(Random())
        self.routed: RouteCounts = Counter()

    async def start(self) -> None:
        def on_report(data: bytes) -> None:
            self._fallback.on_report(WorkerReport.model_validate_json(data), time.monotonic())

        await self._bus.subscribe(ALL_REPORTS, on_report)

    async def choose(self, features: RoutingFeatures, served: Sequence[Lane]) -> Route:
        try:
            lanes = {lane.name: lane for lane in eligible(features, served)}
        except NoLane as refusal:
            raise ApiError(400, str(refusal), refusal.field) from None
        speculating = [lane for lane in lanes.values() if lane.method]
        if speculating and all(features.fields & lane.undrafted for lane in speculating):
            features = features.model_copy(update={"drafts": False})
        pick = await self._pick(_by_first_name(features, served[0]), list(lanes.values()))
        expected = (f"{name}={seconds:.2f}s" for name, seconds in pick.seconds.items())
        header = "; ".join([pick.reason, f"kind={features.kind}", *expected])
        return Route([lanes[name] for name in pick.lanes], pick.reason, header, len(served) > 1)

    async def record(self, features: RoutingFeatures, lane: Lane, route: Route) -> None:
        self.routed[lane.model, lane.name, route.reason] += 1
        if route.has_rivals:
            features = _by_first_name(features, lane)
            self._fallback.record(features, lane.name, time.monotonic())
            await self._bus.publish(ROUTED, Routed(features=features, lane=lane.name).encode())

    async def _pick(self, features: RoutingFeatures, lanes: list[Lane]) -> Pick:
        if len(lanes) == 1:  # No choice, so no round trip.
            return Pick(lanes=(lanes[0].name,), reason=Reason.ONLY)
        request = PickRequest(features=features, candidates=tuple(lanes))
        reply = await self._bus.request(PICKS, request.encode(), ROUTER_SECONDS)
        if reply:
            return Pick.model_validate_json(reply)
        return self._fallback.pick(features, lanes, time.monotonic())


def _by_first_name(features: RoutingFeatures, lane: Lane) -> RoutingFeatures:
    """Routers know a model by no alias or adapter."""
    return features if features.model == lane.model else features.model_copy(update={"model": lane.model})
