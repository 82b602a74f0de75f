"""A worker's life: load the model, join a lane, report, and drain."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from dynamo.llm import KvEventPublisher, WorkerMetricsPublisher

from draftlane.cluster.connection import Cluster
from draftlane.cluster.messages import REPORT_SECONDS, REPORTS, WorkerReport
from draftlane.cluster.runtime import namespace
from draftlane.cluster.tasks import background
from draftlane.errors import DraftlaneError
from draftlane.speculation.depth import DepthPolicy
from draftlane.worker.card import Offer, lane_of, register
from draftlane.worker.engine import Engine, EngineInfo
from draftlane.worker.handler import Handler
from draftlane.worker.plan import Plan

log = logging.getLogger(__name__)


@asynccontextmanager
async def run_worker(cluster: Cluster, engine: Engine, plan: Plan, offer: Offer) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.stop)
        log.info("Loading %s", plan.model)
        worker = _Worker(cluster, engine, await engine.start(), plan, offer)
        await stack.enter_async_context(worker.serving())
        yield


class _Worker:
    def __init__(self, cluster: Cluster, engine: Engine, info: EngineInfo, plan: Plan, offer: Offer) -> None:
        self._cluster, self._engine, self._info, self._plan, self._offer = cluster, engine, info, plan, offer
        self._lane = lane_of(plan, offer, info)
        self._endpoint = cluster.runtime.endpoint(f"{namespace(self._lane)}.worker.generate")
        self._id = f"{self._endpoint.connection_id():x}"
        self._handler = Handler(engine, info)
        self._load = WorkerMetricsPublisher()
        self._policy = DepthPolicy(depth=plan.depth)
        self._leaving = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            await self._load.create_endpoint(self._endpoint)
            if self._info.kv_events is not None:
                events = KvEventPublisher(
                    self._endpoint,
                    kv_block_size=self._info.block_size,
                    zmq_endpoint=self._info.kv_events,
                    enable_local_indexer=True,  # A frontend that starts later asks this for what it missed.
                )
                stack.callback(events.shutdown)
            await stack.enter_async_context(background(self._serve(), self._follow_policy()))
            await register(self._endpoint, self._lane, self._plan, self._offer, self._info)
            await stack.enter_async_context(background(self._keep_reporting()))
            log.info("Worker %s serves %s in lane %s", self._id, self._lane.model, self._lane.name)
            yield
            await self._drain()

    async def _serve(self) -> None:
        await self._endpoint.serve_endpoint(self._handler.generate)
        raise DraftlaneError(
            "The worker lost its etcd lease and cannot be reached. Check etcd, then restart it."
        )

    async def _follow_policy(self) -> None:
        launched = self._policy
        async for record in self._cluster.policies.follow(self._lane):
            if (policy := record.over(launched)) != self._policy:
                log.info(
                    "Policy: depth %s, ceiling %s", _or(policy.depth, "auto"), _or(policy.max_depth, "none")
                )
                self._engine.set_policy(policy)
                self._policy = policy

    async def _keep_reporting(self) -> None:
        while True:
            await self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def _report(self) -> None:
        report = WorkerReport(
            worker=self._id,
            engine=self._engine.name,
            lane=self._lane,
            max_depth=self._plan.speculation.max_depth if self._plan.speculation else 0,
            policy=self._policy,
            activity=self._engine.report(),
            leaving=self._leaving,
        )
        self._load.publish(0, kv_used_blocks=round(report.activity.kv_usage * self._info.kv_blocks))
        await self._cluster.bus.publish(REPORTS, report.model_dump_json().encode())

    async def _drain(self) -> None:
        self._leaving = True
        await self._endpoint.unregister_endpoint_instance()
        await self._report()
        if self._handler.in_flight:
            log.info("Finishing %d requests before stopping", self._handler.in_flight)
        await asyncio.sleep(0.2)  # For requests that were routed here just before.
        while self._handler.in_flight:
            await asyncio.sleep(0.05)


def _or(value: int | None, word: str) -> int | str:
    return word if value is None else value
