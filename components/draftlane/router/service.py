"""Answers the frontends' question, "which lane?", from the workers' reports."""

import logging
import time
from random import Random

from draftlane.cluster.bus import Bus
from draftlane.cluster.messages import ALL_REPORTS, PICKS, ROUTED, PickRequest, Routed, WorkerReport
from draftlane.router.pick import Picker

log = logging.getLogger(__name__)


async def start_router(bus: Bus) -> None:
    """It serves while the bus is open. Every router hears where each request went, so any can answer."""
    picker = Picker(Random())

    def hear(data: bytes) -> None:
        picker.hear(WorkerReport.model_validate_json(data), time.monotonic())

    def note(data: bytes) -> None:
        routed = Routed.model_validate_json(data)
        picker.note(routed.features, routed.lane, time.monotonic())

    def pick(data: bytes) -> bytes:
        request = PickRequest.model_validate_json(data)
        return picker.pick(request.features, request.candidates, time.monotonic()).encode()

    await bus.subscribe(ALL_REPORTS, hear)
    await bus.subscribe(ROUTED, note)
    await bus.reply(PICKS, pick)
    log.info("Router ready")
