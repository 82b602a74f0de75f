"""A prefill worker has no lane of its own. It joins every decode lane that can use its KV, and no other."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.rpc import serve_rpc
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import ALL_REPORTS, REPORT_SECONDS, Lane, PrefillReport, WorkerReport
from draftlane.cluster.tasks import background
from draftlane.engines.base import Engine
from draftlane.worker.base import Worker
from draftlane.worker.dynamo.membership import Generate, Membership, join_namespace
from draftlane.worker.kv_handoff import HandoffIssuer
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

COLLECT_SECONDS = 30
"""How long a stopping worker waits for decode workers to fetch the KV that it holds."""


class PrefillWorker(Worker):
    def __init__(self, cluster: Cluster, engine: Engine, model: ModelRegistration) -> None:
        super().__init__(cluster, engine, model)
        assert model.engine.kv is not None
        self._kv = model.engine.kv
        self._seen: set[str] = set()
        self._matches: list[Lane] = []
        self._last_busy = 0.0

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._cluster.bus.subscribe(ALL_REPORTS, self._on_report)
        async with self._cluster.keep_registered(self._register):
            yield

    @asynccontextmanager
    async def _join_lanes(self, session: Session) -> AsyncIterator[None]:
        issuer = HandoffIssuer(session.lease)
        pairing = self._pair(session, partial(self._handler.prefill, issuer), self._memberships)
        async with background(serve_rpc(session, issuer.take), pairing):
            log.info("Worker %s prefills for %s", self.id, self._model.config.served_name)
            yield

    def is_idle(self) -> bool:
        if not super().is_idle() or not self._last_busy:
            self._last_busy = time.monotonic()
        holds_kv = self._engine.report().kv_usage > 0 and time.monotonic() < self._last_busy + COLLECT_SECONDS
        return super().is_idle() and not holds_kv

    def _describe(self, **heartbeat: Any) -> PrefillReport:
        paired = tuple(lane.name for lane in self._matches[: len(self._memberships)])
        return PrefillReport(**heartbeat, model=self._model.config.served_name, kv=self._kv, lanes=paired)

    def _on_report(self, data: bytes) -> None:
        lane = WorkerReport.model_validate_json(data).lane
        if lane.model == self._model.config.served_name and lane.kv and lane.name not in self._seen:
            self._seen.add(lane.name)
            mismatches = self._kv.mismatches(lane.kv)
            if mismatches:
                log.warning("Not pairing with lane %s. %s", lane.name, "; ".join(mismatches))
            else:
                self._matches.append(lane)

    async def _pair(self, session: Session, prefill: Generate, joined: list[Membership]) -> None:
        """Joins the matching lanes in turn, and keeps their endpoints until it is cancelled."""
        async with AsyncExitStack() as stack:
            while True:
                while len(joined) < len(self._matches) and not self.is_leaving:
                    lane = self._matches[len(joined)]
                    joining = join_namespace(session, lane.namespace, lane.address, self._model, prefill)
                    joined.append(await stack.enter_async_context(joining))
                    log.info("Paired with lane %s", lane.name)
                await asyncio.sleep(REPORT_SECONDS / 5)
