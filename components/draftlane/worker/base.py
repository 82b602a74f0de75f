"""What workers of every role have in common."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.engine_metrics import EngineMetrics
from draftlane.cluster.etcd import ETCD_SECONDS
from draftlane.cluster.messages import REPORT_SECONDS, PrefillReport, WorkerReport
from draftlane.cluster.queues import BACKLOGS, Backlogs
from draftlane.engines.base import Engine
from draftlane.worker.dynamo.membership import Membership
from draftlane.worker.handler import Handler
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

STRAGGLER_SECONDS = 0.2
"""For requests that were routed here just before the worker left."""


class Worker(ABC):
    def __init__(self, cluster: Cluster, engine: Engine, model: ModelRegistration) -> None:
        self._cluster, self._engine, self._model = cluster, engine, model
        self.id = ""
        """The first lease, which is how Dynamo's own logs and metrics name the worker."""
        self._lease = 0
        self._handler = Handler(engine, model.engine)
        self._memberships: list[Membership] = []
        self._backlogs = Backlogs()
        self.is_leaving = False
        self._last_report: WorkerReport | PrefillReport | None = None

    @abstractmethod
    def serving(self) -> AbstractAsyncContextManager[None]:
        """Requests can arrive for as long as this is entered. It keeps `_register` entered."""

    @abstractmethod
    def _join_lanes(self, session: Session) -> AbstractAsyncContextManager[None]:
        """Joins the worker's lanes in this session, and adds each to `_memberships`."""

    @abstractmethod
    def _describe(self, **heartbeat: Any) -> WorkerReport | PrefillReport: ...

    def is_ready(self) -> bool:
        return self._last_report is not None and not self.is_leaving

    async def metrics(self) -> bytes:
        reports = [self._last_report] if self._last_report else []
        return generate_latest(EngineMetrics(reports)) + generate_latest(PROCESS_COLLECTOR)

    def is_idle(self) -> bool:
        return not self._handler.in_flight.count

    async def keep_reporting(self) -> None:
        await self._cluster.bus.subscribe(BACKLOGS, self._backlogs.on_message)
        while True:
            await self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def drain(self) -> None:
        """Leaves its lanes, and finishes what is under way."""
        self.is_leaving = True
        try:
            async with asyncio.timeout(ETCD_SECONDS):
                await asyncio.gather(*(membership.leave() for membership in self._memberships))
        except Exception as error:
            log.warning("Cannot tell etcd that this worker leaves, so it turns requests away (%r)", error)
        await self._report()
        await asyncio.sleep(STRAGGLER_SECONDS)
        self._handler.in_flight.is_closed = True
        if not self.is_idle():
            log.info("Finishing what is under way before stopping")
        while not self.is_idle():
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def _register(self, session: Session) -> AsyncIterator[None]:
        self._lease, self._memberships = session.lease, []
        self.id = self._handler.worker_id = self.id or f"{session.lease:x}"
        async with self._join_lanes(session):
            yield

    async def _report(self) -> None:
        ours = {"requests": self._handler.request_stats, "backlog": self._backlogs.of(self.id)}
        stats = self._engine.report().model_copy(update=ours)
        report = self._last_report = self._describe(
            worker=self.id,
            lease=self._lease,
            engine=self._engine.name,
            engine_version=self._model.engine.version,
            host=socket.gethostname(),
            stats=stats,
            work=self._handler.work_meter.take(),
            leaving=self.is_leaving,
        )
        for membership in self._memberships:
            membership.publish_load(stats.kv_usage)
        await self._cluster.bus.publish(report.subject, report.encode())
