"""Keeps a frontend's registry, readiness and alerts up to date."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import (
    ALL_REPORTS,
    PREFILL_REPORTS,
    REPORT_SECONDS,
    PrefillReport,
    WorkerReport,
)
from draftlane.cluster.releases import Roster, announce
from draftlane.cluster.tasks import background
from draftlane.frontend.admin.plan import Planner
from draftlane.frontend.alerts import lane_alerts
from draftlane.frontend.history import History
from draftlane.frontend.lost_workers import LostWorkers
from draftlane.frontend.readiness import Readiness
from draftlane.frontend.registry import LaneRegistry
from draftlane.frontend.speedup import Speedup, speedup
from draftlane.frontend.window import RecentReports

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
ROUND_TRIP_SECONDS = 1


class ClusterWatcher:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._bus_answers, self._heard_at = True, time.monotonic()
        self.registry = LaneRegistry(time.monotonic)
        self._readiness = Readiness(self.registry)
        self.recent = RecentReports()
        self.history = History()
        self.planner = Planner(self.registry)
        self.alerts: dict[str, str] = {}
        """By lane address."""
        self.lost_workers = LostWorkers()
        self.roster = Roster()
        self.is_draining = False

    @property
    def bus_connected(self) -> bool:
        """A frozen server keeps its connections, so it must also answer."""
        return self._bus.connected and self._bus_answers

    def is_ready(self) -> bool:
        return not self.is_draining and self._readiness.is_ready(time.monotonic(), self.bus_connected)

    def speedups(self) -> dict[str, Speedup]:
        """By lane address."""
        lanes = self.registry.reports()
        return {address: speedup(each, self.recent.window(each), lanes) for address, each in lanes.items()}

    async def run(self, reachable_lanes: Callable[[], Awaitable[set[str]]]) -> None:
        await self._bus.subscribe(ALL_REPORTS, self._on_report)
        await self._bus.subscribe(PREFILL_REPORTS, self._on_prefill_report)
        await self.roster.listen(self._bus)
        async with background(announce(self._bus, "frontend")):
            await self._poll(reachable_lanes)

    async def _poll(self, reachable_lanes: Callable[[], Awaitable[set[str]]]) -> None:
        while True:
            self._update_lanes(await reachable_lanes())
            now = time.monotonic()
            is_quiet = now - self._heard_at > REPORT_SECONDS
            self._bus_answers = not is_quiet or await self._bus.flush(ROUND_TRIP_SECONDS)
            self._readiness.update(now, self.bus_connected)
            self.lost_workers.update(now, self.bus_connected)
            self._update_alerts()
            await asyncio.sleep(POLL_SECONDS)

    def _on_report(self, data: bytes) -> None:
        report = WorkerReport.model_validate_json(data)
        self.registry.on_report(report)
        now = self._heard_at = time.monotonic()
        self.lost_workers.on_report(report, now)
        self.planner.on_report(report, now)
        if work := self.recent.on_report(report, now):
            self.history.add(report, work, now)

    def _on_prefill_report(self, data: bytes) -> None:
        report = PrefillReport.model_validate_json(data)
        self.registry.on_prefill_report(report)
        self.planner.on_report(report, time.monotonic())
        self.lost_workers.on_report(report, time.monotonic())

    def _update_lanes(self, reachable: set[str]) -> None:
        before = self.registry.reachable
        self.registry.set_reachable(reachable)
        for address in before ^ self.registry.reachable:
            log.info("Lane %s is %s", address, "gone" if address in before else "ready")

    def _update_alerts(self) -> None:
        alerts = lane_alerts(self.registry.reports(), self.speedups(), self.alerts)
        for address, alert in alerts.items() - self.alerts.items():
            log.warning("Lane %s: %s", address, alert)
        self.alerts = alerts
