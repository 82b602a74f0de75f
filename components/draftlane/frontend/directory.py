"""The frontend's knowledge of lanes, and its choice among them."""

import asyncio
import logging
import time
from contextlib import suppress

import aiohttp

from draftlane.cluster.bus import Bus
from draftlane.cluster.fleet import Fleet
from draftlane.cluster.messages import PICKS, REPORTS, Lane, Needs, Pick, PickRequest, WorkerReport
from draftlane.frontend.errors import ApiError
from draftlane.router.rules import NoLane, eligible, rank

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25
ROUTER_SECONDS = 0.05


class Directory:
    """Workers' reports say what a lane is; the pipeline says whether it can be reached.

    A lane outlives its reports for as long as the pipeline lists it, so requests flow without NATS.
    """

    def __init__(self, bus: Bus, pipeline: aiohttp.ClientSession) -> None:
        self._bus, self._pipeline = bus, pipeline
        self._fleet = Fleet()
        self._described: dict[str, Lane] = {}
        self._had_models: set[str] = set()
        self.lanes: list[Lane] = []

    async def follow(self) -> None:
        await self._bus.subscribe(REPORTS, self._hear)
        while True:
            with suppress(aiohttp.ClientError):  # The pipeline is still starting.
                async with self._pipeline.get("/v1/models") as response:
                    response.raise_for_status()
                    self._update({model["id"] for model in (await response.json())["data"]})
            await asyncio.sleep(POLL_SECONDS)

    def reports(self) -> dict[str, list[WorkerReport]]:
        return self._fleet.by_lane(time.monotonic())

    def models(self) -> list[str]:
        return sorted({lane.model for lane in self.lanes})

    def is_ready(self) -> bool:
        """etcd lists a killed worker until its lease ends. Silence on a working bus tells sooner."""
        heard = self.reports()
        return any(lane.address in heard or not self._bus.connected for lane in self.lanes)

    def lanes_of(self, model: str) -> list[Lane]:
        if lanes := [lane for lane in self.lanes if lane.model == model]:
            return lanes
        if model in self._had_models or not self.lanes:
            raise ApiError(503, f"No worker of `{model}` is ready. Try again when /health answers 200.")
        message = f"The model `{model}` does not exist. Served here: {', '.join(self.models())}."
        raise ApiError(404, message, "model", "model_not_found")

    async def choose(self, needs: Needs) -> list[Lane]:
        """The lanes that can run the request, best first. The router is asked only if there is a choice."""
        try:
            lanes = eligible(needs, self.lanes_of(needs.model))
        except NoLane as refusal:
            raise ApiError(400, str(refusal), refusal.field) from None
        if len(lanes) == 1:
            return lanes
        question = PickRequest(needs=needs, among=tuple(lanes)).model_dump_json().encode()
        if (answer := await self._bus.ask(PICKS, question, ROUTER_SECONDS)) is None:
            return rank(needs, lanes, self.reports())
        by_name = {lane.name: lane for lane in lanes}
        return [by_name[name] for name in Pick.model_validate_json(answer).lanes]

    def _hear(self, data: bytes) -> None:
        report = WorkerReport.model_validate_json(data)
        self._fleet.hear(report, time.monotonic())
        self._described[report.lane.address] = report.lane

    def _update(self, reachable: set[str]) -> None:
        known = reachable | self.reports().keys()
        self._described = {address: lane for address, lane in self._described.items() if address in known}
        before = {lane.address for lane in self.lanes}
        self.lanes = [lane for address, lane in sorted(self._described.items()) if address in reachable]
        self._had_models.update(self.models())
        for address in before ^ {lane.address for lane in self.lanes}:
            log.info("Lane %s is %s", address, "gone" if address in before else "ready")
