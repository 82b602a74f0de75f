"""The route behind `draftlane plan`, and the number of workers that each lane's targets call for."""

import asyncio
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from statistics import median_low
from typing import Annotated

from pydantic import Field, ValidationError

from draftlane.cluster.messages import Lane, PrefillReport, WorkerReport
from draftlane.cluster.policy import LanePolicy, PolicyStore, Seconds
from draftlane.cluster.sizing import LanePlan, Targets
from draftlane.errors import DraftlaneError
from draftlane.frontend.http.body import parse_object
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.schema import Strict
from draftlane.frontend.registry import LaneRegistry
from draftlane.frontend.teams.room import slots_of
from draftlane.router.sizing.advice import Sizer, TooLittleData
from draftlane.router.sizing.measured import Sample

WINDOW_SECONDS = 180
REFRESH_SECONDS = 15


class Question(Strict):
    ttft_seconds: Seconds
    tpot_seconds: Seconds
    scale: Annotated[float, Field(gt=0, le=1000)] = 1.0


class Planner:
    def __init__(self, registry: LaneRegistry) -> None:
        self._registry = registry
        self._samples: defaultdict[tuple[str, bool], deque[Sample]] = defaultdict(deque)
        """By a lane's address, and whether they are from its prefill workers."""
        self._held: dict[str, int] = {}
        self._thread = ThreadPoolExecutor(1)
        self.desired: dict[tuple[str, str, str], int] = {}
        """By model, lane and role."""

    def on_report(self, report: WorkerReport | PrefillReport, now: float) -> None:
        """A request is offered once it waits in a frontend, or is at a prefill worker."""
        stats, is_prefill = report.stats, isinstance(report, PrefillReport)
        if isinstance(report, PrefillReport):
            lanes = [f"{report.model}@{name}" for name in report.lanes]
            held, taken = stats.queued + stats.running, 0
        else:
            lanes, held, taken = [report.lane.address], stats.backlog, report.work.arrivals
        offered = taken + held - self._held.get(report.worker, held)
        self._held[report.worker] = held
        for lane in lanes:
            self._samples[lane, is_prefill].append(
                Sample(now, report.worker, report.work, offered / len(lanes))
            )

    async def answer(self, exchange: Exchange) -> None:
        try:
            asked = Question.model_validate(parse_object(await exchange.body(2**16), Limits()))
        except ValidationError as error:
            raise ApiError.from_validation(error) from None
        targets = Targets(asked.ttft_seconds, asked.tpot_seconds)
        lanes = self._registry.reports().values()
        await exchange.respond_json(
            {"lanes": [await self._plan(each, targets, asked.scale) for each in lanes]}
        )

    async def run(self, policies: PolicyStore) -> None:
        stored: dict[str, LanePolicy] = {}
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            self.forget(time.monotonic() - WINDOW_SECONDS)
            with suppress(DraftlaneError):  # Without etcd, the targets stay as they were.
                stored = await policies.stored()
            await self.refresh(stored)

    def forget(self, before: float) -> None:
        for key, samples in list(self._samples.items()):
            while samples and samples[0].at < before:
                samples.popleft()
            if not samples:
                del self._samples[key]
        heard = {sample.worker for samples in self._samples.values() for sample in samples}
        self._held = {worker: held for worker, held in self._held.items() if worker in heard}

    async def refresh(self, policies: dict[str, LanePolicy]) -> None:
        desired: dict[tuple[str, str, str], int] = {}
        for address, workers in self._registry.reports().items():
            lane, targets = workers[0].lane, policies.get(address, LanePolicy()).targets
            if targets is None:
                continue
            plan = await self._plan(workers, targets, 1.0)
            fleet = plan.split if lane.kv else plan.aggregated
            if fleet:
                desired |= {(lane.model, lane.name, role): count for role, count in fleet.workers.items()}
            elif self._is_quiet(lane):
                desired |= {(lane.model, lane.name, role): 1 for role in plan.workers}
        self.desired = desired

    def _is_quiet(self, lane: Lane) -> bool:
        """It may have too few requests to plan from, but one worker would be idle half of the time."""
        samples = self._samples[lane.address, False]
        seconds = samples[-1].at - samples[0].at if samples else 0
        return seconds > WINDOW_SECONDS / 2 and sum(each.work.seconds for each in samples) < seconds / 2

    async def _plan(self, workers: list[WorkerReport], targets: Targets, scale: float) -> LanePlan:
        lane, slots = workers[0].lane, median_low(map(slots_of, workers))
        present = {"agg": len(workers)}
        if lane.kv:
            present = {"prefill": len(self._registry.prefill_workers_of(lane)), "decode": len(workers)}
        plan = LanePlan(lane.model, lane.name, present)
        samples = list(self._samples[lane.address, False]), list(self._samples[lane.address, True])
        try:
            return await asyncio.wrap_future(
                self._thread.submit(lambda: Sizer.of(*samples, slots, scale).advise(plan, targets))
            )
        except TooLittleData as problem:
            return replace(plan, problem=str(problem))
