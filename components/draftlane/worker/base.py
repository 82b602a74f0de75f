"""What workers of every role have in common."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from dynamo.runtime import DistributedRuntime

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.lease import lease_of
from draftlane.cluster.dynamo.rpc import WorkerRpc, answer_questions
from draftlane.cluster.etcd import ETCD_SECONDS
from draftlane.cluster.messages import REPORT_SECONDS, EngineStats, Heartbeat
from draftlane.cluster.tasks import background
from draftlane.engines.base import Engine
from draftlane.planning.kv_format import Role
from draftlane.worker.dynamo.membership import Membership
from draftlane.worker.handler import Handler
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

STRAGGLER_SECONDS = 0.2
"""For requests that were routed here just before the worker left."""


class Worker(ABC):
    def __init__(self, cluster: Cluster, engine: Engine, card: ModelRegistration) -> None:
        self._cluster, self._engine, self._card = cluster, engine, card
        self._id = ""
        """The first lease, which is how Dynamo's own logs and metrics name the worker."""
        self._handler = Handler(engine, card.engine)
        self._memberships: list[Membership] = []
        self._leaving = False

    @abstractmethod
    def serving(self) -> AbstractAsyncContextManager[None]:
        """Requests can arrive for as long as this is entered. It attends the cluster with `_presence`."""

    @abstractmethod
    def _member(self, runtime: DistributedRuntime) -> AbstractAsyncContextManager[None]:
        """Joins the worker's lanes on this runtime, and adds each to `_memberships`."""

    @abstractmethod
    def _describe(self, **heartbeat: Any) -> Heartbeat: ...

    def is_idle(self) -> bool:
        return not self._handler.in_flight

    async def keep_reporting(self) -> None:
        while True:
            await self._report(self._engine.report())
            await asyncio.sleep(REPORT_SECONDS)

    async def leave(self) -> None:
        self._leaving = True
        try:
            async with asyncio.timeout(ETCD_SECONDS):
                await asyncio.gather(*(membership.leave() for membership in self._memberships))
        except Exception as error:
            log.warning("Cannot tell etcd that this worker leaves, so it turns requests away (%r)", error)
        await self._report(self._engine.report())
        await asyncio.sleep(STRAGGLER_SECONDS)
        self._handler.is_closed = True

    @asynccontextmanager
    async def _presence(self, runtime: DistributedRuntime) -> AsyncIterator[None]:
        tickets = self._handler.tickets
        tickets.lease, self._memberships = lease_of(runtime), []
        self._id = self._id or f"{tickets.lease:x}"
        if self._card.plan.role is Role.DECODE:
            tickets.questioner = await WorkerRpc.on(runtime)
        async with background(answer_questions(runtime, tickets.answer)), self._member(runtime):
            yield

    async def _report(self, activity: EngineStats) -> None:
        report = self._describe(
            worker=self._id,
            lease=self._handler.tickets.lease,
            engine=self._engine.name,
            stats=activity,
            leaving=self._leaving,
        )
        for membership in self._memberships:
            membership.publish_load(activity.kv_usage)
        await self._cluster.bus.publish(report.subject, report.encode())
