"""Answers the frontends' question, "which lane?", from the workers' reports."""

import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from random import Random

from prometheus_client import PROCESS_COLLECTOR, Counter, generate_latest

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import ALL_REPORTS, PICKS, ROUTED, PickRequest, Routed, WorkerReport
from draftlane.cluster.releases import announce
from draftlane.cluster.tasks import background
from draftlane.router.pick import Picker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Router:
    _bus: Bus
    _picks: Counter

    def is_ready(self) -> bool:
        return self._bus.connected

    async def metrics(self) -> bytes:
        return generate_latest(self._picks) + generate_latest(PROCESS_COLLECTOR)


@asynccontextmanager
async def run_router(bus: Bus) -> AsyncIterator[Router]:
    """Every router is told where each request went, so any can answer."""
    picker = Picker(Random())
    labels = ["model_name", "lane", "reason"]
    picks = Counter("draftlane_router_picks", "Lanes that this router chose", labels, registry=None)

    def on_report(data: bytes) -> None:
        picker.on_report(WorkerReport.model_validate_json(data), time.monotonic())

    def on_routed(data: bytes) -> None:
        routed = Routed.model_validate_json(data)
        picker.record(routed.features, routed.lane, time.monotonic())

    def pick(data: bytes) -> bytes:
        request = PickRequest.model_validate_json(data)
        choice = picker.pick(request.features, request.candidates, time.monotonic())
        picks.labels(request.features.model, choice.lanes[0], choice.reason).inc()
        return choice.encode()

    await bus.subscribe(ALL_REPORTS, on_report)
    await bus.subscribe(ROUTED, on_routed)
    await bus.reply(PICKS, pick)
    log.info("Router ready")
    async with background(announce(bus, "router")):
        yield Router(bus, picks)
