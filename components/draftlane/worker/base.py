"""What workers of every role have in common."""

import asyncio
from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager

from draftlane.cluster.connection import Cluster
from draftlane.cluster.messages import REPORT_SECONDS, Activity, Heartbeat
from draftlane.worker.card import Card
from draftlane.worker.engine import Engine
from draftlane.worker.handler import Handler
from draftlane.worker.membership import Membership, worker_id


class Worker(ABC):
    def __init__(self, cluster: Cluster, engine: Engine, card: Card) -> None:
        self._cluster, self._engine, self._card = cluster, engine, card
        self._id = worker_id(cluster.runtime)
        self._handler = Handler(engine, card.engine)
        self._memberships: list[Membership] = []
        self._leaving = False

    @abstractmethod
    def serving(self) -> AbstractAsyncContextManager[None]:
        """Requests can arrive for as long as this is entered."""

    @abstractmethod
    def _describe(self, activity: Activity) -> Heartbeat: ...

    def is_idle(self) -> bool:
        return not self._handler.in_flight

    async def keep_reporting(self) -> None:
        while True:
            await self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def leave(self) -> None:
        self._leaving = True
        for membership in self._memberships:
            await membership.leave()
        await self._report()

    async def _report(self) -> None:
        report = self._describe(self._engine.report())
        for membership in self._memberships:
            membership.publish_load(report.activity.kv_usage)
        await self._cluster.bus.publish(report.subject, report.encode())
