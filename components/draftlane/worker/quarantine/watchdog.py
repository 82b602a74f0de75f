"""Compares this worker's acceptance with its lane's, withdraws it, and brings it back."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from draftlane.cluster.health import Health
from draftlane.cluster.messages import REPORT_SECONDS, WorkerReport
from draftlane.cluster.registry import WorkerRegistry
from draftlane.engines.base import Engine, EngineInfo
from draftlane.speculation.depth import DepthPolicy
from draftlane.worker.policy_follower import PolicyFollower
from draftlane.worker.quarantine.acceptance import AcceptanceMonitor, should_return
from draftlane.worker.quarantine.probe import probe

if TYPE_CHECKING:
    from draftlane.worker.lane_worker import LaneWorker

log = logging.getLogger(__name__)

MAX_PROBE_INTERVAL_SECONDS = 600


class AcceptanceWatchdog:
    def __init__(
        self, worker: "LaneWorker", engine: Engine, info: EngineInfo, policy: PolicyFollower, window: float
    ) -> None:
        self._worker, self._engine, self._info, self._policy = worker, engine, info, policy
        self._monitor = AcceptanceMonitor(window)
        self._peers: WorkerRegistry[WorkerReport] = WorkerRegistry()
        self._probe_interval = window / 4

    def health(self, withdrawn: bool) -> Health:
        return Health(self._monitor.acceptance, self._monitor.usual, withdrawn)

    def on_report(self, data: bytes) -> None:
        self._peers.on_report(WorkerReport.model_validate_json(data), time.monotonic())

    async def run(self) -> None:
        while not self._worker.is_leaving:
            self._monitor.observe(time.monotonic(), *self._engine.report().first_positions)
            if self._monitor.should_withdraw(time.monotonic(), self._peer_health()):
                await self._quarantine()
                # A fault that probes miss must not make the worker flap.
                self._probe_interval = min(2 * self._probe_interval, MAX_PROBE_INTERVAL_SECONDS)
            await asyncio.sleep(REPORT_SECONDS)

    async def _quarantine(self) -> None:
        percent = 100 * (self._monitor.acceptance or 0)
        log.warning("Withdrawing: acceptance is %.0f%%, far below the lane's", percent)
        await self._worker.set_withdrawn(True)
        probed, due = None, time.monotonic() + self._probe_interval
        while not should_return(probed, self._peer_health()):
            await asyncio.sleep(REPORT_SECONDS)
            if time.monotonic() >= due and self._worker.is_idle():
                probed = await self._probe()
                due = time.monotonic() + self._probe_interval
        if not self._worker.is_leaving:
            self._monitor.reset()
            await self._worker.set_withdrawn(False)

    async def _probe(self) -> float:
        self._engine.set_policy(DepthPolicy(depth=1))  # The governor has given up on this drafter by now.
        try:
            return await probe(self._engine, self._info)
        finally:
            self._engine.set_policy(self._policy.depth)

    def _peer_health(self) -> list[Health]:
        reports = self._peers.live(time.monotonic())
        return [report.health for report in reports if report.worker != self._worker.id]
