"""Gets each request a lane: from the router if it answers in time, else by the same rules here."""

import time
from collections import Counter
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
from draftlane.frontend.directory import Directory
from draftlane.frontend.http.errors import ApiError
from draftlane.router.filter import NoLane, eligible
from draftlane.router.pick import Picker

ROUTER_SECONDS = 0.05

RouteCounts = Counter[tuple[str, str, str]]
"""By model, lane and reason."""


class Dispatcher:
    def __init__(self, bus: Bus, directory: Directory) -> None:
        self._bus, self._directory = bus, directory
        self._standby = Picker(Random())
        self.routed: RouteCounts = Counter()

    async def start(self) -> None:
        def hear(data: bytes) -> None:
            self._standby.hear(WorkerReport.model_validate_json(data), time.monotonic())

        await self._bus.subscribe(ALL_REPORTS, hear)

    async def choose(self, needs: RoutingFeatures) -> tuple[list[Lane], str]:
        """The lanes that can run the request, the chosen one first, and the reason as a header's value."""
        served = self._directory.lanes_of(needs.model)
        try:
            lanes = {lane.name: lane for lane in eligible(needs, served)}
        except NoLane as refusal:
            raise ApiError(400, str(refusal), refusal.field) from None
        pick = await self._pick(needs, list(lanes.values()))
        ranked = [lanes[name] for name in pick.lanes]
        await self.record(needs, ranked[0], pick.reason, announce=len(served) > 1)
        expected = (f"{name}={seconds:.2f}s" for name, seconds in pick.seconds.items())
        return ranked, "; ".join([pick.reason, f"kind={needs.kind}", *expected])

    async def record(self, needs: RoutingFeatures, lane: Lane, reason: Reason, announce: bool = True) -> None:
        self.routed[lane.model, lane.name, reason] += 1
        if announce:
            self._standby.note(needs, lane.name, time.monotonic())
            await self._bus.publish(ROUTED, Routed(features=needs, lane=lane.name).encode())

    async def _pick(self, needs: RoutingFeatures, lanes: list[Lane]) -> Pick:
        if len(lanes) == 1:  # No choice, so no round trip.
            return Pick(lanes=(lanes[0].name,), reason=Reason.ONLY)
        answer = await self._bus.request(
            PICKS, PickRequest(features=needs, candidates=tuple(lanes)).encode(), ROUTER_SECONDS
        )
        return (
            Pick.model_validate_json(answer) if answer else self._standby.pick(needs, lanes, time.monotonic())
        )
