"""Answers the frontends' question, "which lane?", from the workers' reports."""

import logging
import time

from draftlane.cluster.bus import Bus
from draftlane.cluster.fleet import Fleet
from draftlane.cluster.messages import PICKS, REPORTS, Pick, PickRequest, WorkerReport
from draftlane.router.rules import rank

log = logging.getLogger(__name__)


async def start_router(bus: Bus) -> None:
    """It serves for as long as the bus is open. It stores nothing, so any number can run."""
    fleet = Fleet()

    def hear(data: bytes) -> None:
        fleet.hear(WorkerReport.model_validate_json(data), time.monotonic())

    def pick(data: bytes) -> bytes:
        request = PickRequest.model_validate_json(data)
        lanes = rank(request.needs, request.among, fleet.by_lane(time.monotonic()))
        log.debug("Picked %s", lanes[0].address)
        return Pick(lanes=tuple(lane.name for lane in lanes)).model_dump_json().encode()

    await bus.subscribe(REPORTS, hear)
    await bus.answer(PICKS, pick)
    log.info("Router ready")
