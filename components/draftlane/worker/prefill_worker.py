"""A prefill worker has no lane of its own. It joins every decode lane that can use its KV, and no other."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from draftlane.cluster.connection import Cluster
from draftlane.cluster.messages import ALL_REPORTS, Activity, Lane, PrefillReport, WorkerReport
from draftlane.cluster.tasks import background
from draftlane.worker.base import Worker
from draftlane.worker.card import Card
from draftlane.worker.engine import Engine
from draftlane.worker.membership import member

log = logging.getLogger(__name__)

COLLECT_SECONDS = 30
"""How long a stopping worker waits for decode workers to fetch the KV that it holds."""


class PrefillWorker(Worker):
    def __init__(self, cluster: Cluster, engine: Engine, card: Card) -> None:
        super().__init__(cluster, engine, card)
        assert card.engine.kv is not None
        self._kv = card.engine.kv
        self._seen: set[str] = set()
        self._new_lanes: asyncio.Queue[Lane] = asyncio.Queue()
        self._paired: list[str] = []
        self._last_busy = 0.0

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._cluster.bus.subscribe(ALL_REPORTS, self._hear)
        async with background(self._pair()):
            log.info("Worker %s prefills for %s", self._id, self._card.offer.served_name)
            yield

    def is_idle(self) -> bool:
        if not super().is_idle() or not self._last_busy:
            self._last_busy = time.monotonic()
        holds_kv = self._engine.report().kv_usage > 0 and time.monotonic() < self._last_busy + COLLECT_SECONDS
        return super().is_idle() and not holds_kv

    def _describe(self, activity: Activity) -> PrefillReport:
        return PrefillReport(
            worker=self._id,
            engine=self._engine.name,
            activity=activity,
            leaving=self._leaving,
            model=self._card.offer.served_name,
            kv=self._kv,
            lanes=tuple(self._paired),
        )

    def _hear(self, data: bytes) -> None:
        lane = WorkerReport.model_validate_json(data).lane
        if lane.model == self._card.offer.served_name and lane.kv and lane.name not in self._seen:
            self._seen.add(lane.name)
            if mismatches := self._kv.mismatches(lane.kv):
                log.warning("Not pairing with lane %s. %s", lane.name, "; ".join(mismatches))
            else:
                self._new_lanes.put_nowait(lane)

    async def _pair(self) -> None:
        async with AsyncExitStack() as stack:
            while (lane := await self._new_lanes.get()) and not self._leaving:
                joined = member(
                    self._cluster.runtime, lane.namespace, lane.address, self._card, self._handler.prefill
                )
                self._memberships.append(await stack.enter_async_context(joined))
                self._paired.append(lane.name)
                log.info("Paired with lane %s", lane.name)
            await asyncio.Future()  # Draining: keep the endpoints until the requests on them end.
