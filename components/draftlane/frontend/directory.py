"""The frontend's knowledge of lanes and workers."""

import asyncio
import json
import logging
import math
import time

from draftlane.cluster.bus import Bus
from draftlane.cluster.health import has_dropped_for_all
from draftlane.cluster.messages import ALL_REPORTS, PREFILL_REPORTS, Lane, PrefillReport, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS, WorkerRegistry, by_lane
from draftlane.frontend.api.dynamo.upstream import Upstream
from draftlane.frontend.http.errors import ApiError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
CATCH_UP_SECONDS = 30
"""How long a new frontend that can serve one lane stays unready for the sake of the others."""


class Directory:
    """Workers' reports say what a lane is; the pipeline says whether it can be reached.

    A lane outlives its reports for as long as the pipeline lists it, so requests flow without NATS.
    """

    def __init__(self, bus: Bus, pipeline: Upstream) -> None:
        self._bus, self._pipeline = bus, pipeline
        self._fleet: WorkerRegistry[WorkerReport] = WorkerRegistry()
        self._prefill: WorkerRegistry[PrefillReport] = WorkerRegistry()
        self._described: dict[str, Lane] = {}
        self._had_models: set[str] = set()
        self._reachable: set[str] = set()
        self._deaf_at = -math.inf
        self._caught_up_at = math.inf
        self.alerts: dict[str, str] = {}
        """By lane address."""

    async def follow(self) -> None:
        await self._bus.subscribe(ALL_REPORTS, self._hear)
        await self._bus.subscribe(PREFILL_REPORTS, self._hear_prefill)
        while True:
            models = await self._pipeline.get("/v1/models")
            self._update({model["id"] for model in json.loads(models)["data"]} if models else set())
            if not self._bus.connected:
                self._deaf_at = time.monotonic()
            await asyncio.sleep(POLL_SECONDS)

    @property
    def lanes(self) -> list[Lane]:
        """Those that can serve."""
        return [lane for lane in self.known_lanes() if lane.address in self._reachable]

    def reports(self) -> dict[str, list[WorkerReport]]:
        return by_lane(self._fleet.live(time.monotonic()))

    def prefill_reports(self) -> list[PrefillReport]:
        return self._prefill.live(time.monotonic())

    def known_lanes(self) -> list[Lane]:
        """Also those that cannot serve yet, such as a decode lane that waits for a prefill worker."""
        return [lane for _, lane in sorted(self._described.items())]

    def models(self) -> list[str]:
        return sorted({lane.model for lane in self.lanes})

    def is_ready(self) -> bool:
        """etcd can list a worker that is dead. Silence tells, once the bus has worked for a while."""
        heard = self.reports()
        was_deaf = not self._bus.connected or time.monotonic() < self._deaf_at + SILENCE_SECONDS
        has_caught_up = time.monotonic() >= self._caught_up_at
        return has_caught_up and any(lane.address in heard or was_deaf for lane in self.lanes)

    def is_returning(self, model: str) -> bool:
        """It has a worker that is alive and could serve alone, as while that registers again."""
        lanes = [workers[0].lane for workers in self.reports().values()]
        return any(lane.model == model and not lane.needs_prefill for lane in lanes)

    def leases_heard_since(self, moment: float) -> set[int]:
        return {each.lease for fleet in (self._fleet, self._prefill) for each in fleet.reported_since(moment)}

    def forget(self, lease: int) -> str:
        """Returns the worker's name."""
        return self._fleet.remove(lease) or self._prefill.remove(lease) or f"{lease:x}"

    def lanes_of(self, model: str) -> list[Lane]:
        if lanes := [lane for lane in self.lanes if lane.model == model]:
            return lanes
        if model in self._had_models or not self.lanes:
            raise ApiError(503, f"No worker of `{model}` is ready. Try again when /health answers 200.")
        message = f"The model `{model}` does not exist. Served here: {', '.join(self.models())}."
        raise ApiError(404, message, "model", "model_not_found")

    def _hear_prefill(self, data: bytes) -> None:
        self._prefill.on_report(PrefillReport.model_validate_json(data), time.monotonic())

    def _hear(self, data: bytes) -> None:
        report = WorkerReport.model_validate_json(data)
        self._fleet.on_report(report, time.monotonic())
        self._described[report.lane.address] = report.lane
        self._had_models.add(report.lane.model)

    def _update(self, reachable: set[str]) -> None:
        reports = self.reports()
        known = reachable | reports.keys()
        self._described = {address: lane for address, lane in self._described.items() if address in known}
        before, self._reachable = self._reachable, reachable & self._described.keys()
        for address in before ^ self._reachable:
            log.info("Lane %s is %s", address, "gone" if address in before else "ready")
        if self._reachable and self._caught_up_at > (now := time.monotonic()):
            is_behind = any(map(self._awaits, (workers[0].lane for workers in reports.values())))
            self._caught_up_at = min(self._caught_up_at, now + CATCH_UP_SECONDS * is_behind)
        self._raise_alerts(reports)

    def _awaits(self, lane: Lane) -> bool:
        """The pipeline takes lanes up one by one, and a balancer must not send it the rest too early."""
        is_whole = not lane.needs_prefill or any(each.serves(lane) for each in self.prefill_reports())
        return is_whole and lane.address not in self._reachable

    def _raise_alerts(self, reports: dict[str, list[WorkerReport]]) -> None:
        alerts = {
            address: "Acceptance is very low on all workers, so none withdraws. Check drafter and traffic."
            for address, workers in reports.items()
            if has_dropped_for_all([worker.health for worker in workers])
        }
        for address in alerts.keys() - self.alerts.keys():
            log.warning("Lane %s: %s", address, alerts[address])
        self.alerts = alerts
