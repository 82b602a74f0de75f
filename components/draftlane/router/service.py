"""Answers the frontends' question, "which lane?", from the workers' reports."""

import logging
import time
from random import Random

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import ALL_REPORTS, PICKS, ROUTED, PickRequest, Routed, WorkerReport
from draftlane.router.pick import Picker

log = logging.getLogger(__name__)


async def start_router(bus: Bus) -> None:
    """It serves while the bus is open. Every router is told where each request went, so any can answer."""
    picker = Picker(Random())

    def on_report(data: bytes) -> None:
        picker.on_report(WorkerReport.model_validate_json(data), time.monotonic())

    def on_routed(data: bytes) -> None:
        routed = Routed.model_validate_json(data)
        picker.record(routed.features, routed.lane, time.monotonic())

    def pick(data: bytes) -> bytes:
        request = PickRequest.model_validate_json(data)
        return picker.pick(request.features, request.candidates, time.monotonic()).encode()

    await bus.subscribe(ALL_REPORTS, on_report)
    await bus.subscribe(ROUTED, on_routed)
    await bus.reply(PICKS, pick)
    log.info("Router ready")
