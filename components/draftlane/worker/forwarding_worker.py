"""A lane's worker whose engine is an upstream worker of Dynamo's. It lives only as long as that one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.tasks import background
from draftlane.engines.dynamo.engine import DynamoEngine
from draftlane.engines.dynamo.events import EventRelay
from draftlane.engines.dynamo.settings import Address
from draftlane.errors import DraftlaneError
from draftlane.worker.lane_worker import LaneWorker
from draftlane.worker.registration import ModelRegistration


class ForwardingWorker(LaneWorker):
    def __init__(self, cluster: Cluster, engine: DynamoEngine, model: ModelRegistration) -> None:
        super().__init__(cluster, engine, model)
        self._forwarder = engine
        self._events = EventRelay(cluster, engine)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with (
            background(self._forwarder.watch_progress(), self._events.run()),
            super().serving(),
            background(self._drain_with_upstream()),
        ):
            yield

    @asynccontextmanager
    async def _join_lanes(self, session: Session) -> AsyncIterator[None]:
        await self._forwarder.connect(session)
        if self._model.engine.relays_kv_events:
            endpoints = [Address(namespace, "worker", "generate") for namespace in self._names()]
            await self._events.announce(session.lease, endpoints)
        async with super()._join_lanes(session):
            yield

    async def _drain_with_upstream(self) -> None:
        """A dead one's streams end at once, and migrate. One that drains finishes them."""
        await self._forwarder.until_lost()
        if not self.is_leaving:
            await self.drain()
            raise DraftlaneError(
                f"The upstream worker at {self._forwarder.upstream.address} has stopped or died."
            )
