"""An aggregated or decode worker: a member of one lane, under that lane's policy."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from dynamo.runtime import DistributedRuntime

from draftlane.cluster.connection import Cluster
from draftlane.cluster.health import Health
from draftlane.cluster.messages import REPORT_SECONDS, WorkerReport
from draftlane.cluster.policy import LanePolicy
from draftlane.cluster.registry import WorkerRegistry
from draftlane.cluster.tasks import background
from draftlane.engines.base import Engine
from draftlane.speculation.depth import DepthPolicy
from draftlane.worker.base import Worker
from draftlane.worker.dynamo.membership import member
from draftlane.worker.probe import probe
from draftlane.worker.quarantine.acceptance import AcceptanceWatch, should_return
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)


class LaneWorker(Worker):
    def __init__(self, cluster: Cluster, engine: Engine, card: ModelRegistration) -> None:
        super().__init__(cluster, engine, card)
        self._lane = card.lane()
        self._policy = DepthPolicy(depth=card.plan.depth)
        self._watch = AcceptanceWatch(card.offer.acceptance_window)
        self._peers: WorkerRegistry[WorkerReport] = WorkerRegistry()
        self._withdrawn = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        offer, speculation = self._card.offer, self._card.plan.speculation
        if offer.weight is not None:
            await self._give_first_weight(offer.weight)
        is_watched = offer.acceptance_window and speculation and speculation.method.has_stable_acceptance
        async with (
            background(self._follow_policy()),
            self._cluster.keep_registered(self._presence),
            background(*([self._watch_acceptance()] if is_watched else [])),
        ):
            yield

    @asynccontextmanager
    async def _member(self, runtime: DistributedRuntime) -> AsyncIterator[None]:
        card, lane = self._card, self._lane
        names = {lane.namespace: lane.address}
        if card.offer.shared_namespace:
            names[card.offer.shared_namespace] = lane.model
        async with AsyncExitStack() as stack:
            if not self._leaving:
                for namespace, name in names.items():
                    joined = member(runtime, namespace, name, card, self._handler.generate)
                    self._memberships.append(await stack.enter_async_context(joined))
                log.info("Worker %s serves %s in lane %s", self._id, lane.model, lane.name)
            for membership in self._memberships if self._withdrawn else ():
                await membership.withdraw()
            yield

    def _describe(self, **heartbeat: Any) -> WorkerReport:
        speculation = self._card.plan.speculation
        return WorkerReport(
            **heartbeat,
            lane=self._lane,
            max_depth=speculation.max_depth if speculation else 0,
            max_batch_size=self._card.engine.max_batch_size,
            policy=self._policy,
            latency=self._handler.meter.snapshot(),
            health=Health(self._watch.acceptance, self._watch.usual, self._withdrawn),
        )

    async def _give_first_weight(self, weight: float) -> None:
        """Before joining, so that no request comes in ahead of it. A policy that is already stored stands."""
        if not (await self._cluster.policies.get(self._lane)).is_stored:
            await self._cluster.policies.put(self._lane, LanePolicy(weight=weight))
            self._lane = self._lane.model_copy(update={"weight": weight})

    async def _follow_policy(self) -> None:
        launched = self._policy
        async for record in self._cluster.policies.follow(self._lane):
            # The weight goes on in reports, so routers need no etcd, and frontends keep it without NATS.
            self._lane = self._lane.model_copy(update={"weight": record.weight})
            if (policy := record.over(launched)) != self._policy:
                log.info(
                    "Policy: depth %s, ceiling %s", _or(policy.depth, "auto"), _or(policy.max_depth, "none")
                )
                self._engine.set_policy(policy)
                self._policy = policy

    async def _watch_acceptance(self) -> None:
        def hear(data: bytes) -> None:
            self._peers.on_report(WorkerReport.model_validate_json(data), time.monotonic())

        await self._cluster.bus.subscribe(self._lane.subject, hear)
        rest = self._card.offer.acceptance_window / 4
        while not self._leaving:
            activity = self._engine.report()
            self._watch.observe(time.monotonic(), activity.drafts, sum(activity.spec_decode.accepted_at[:1]))
            if self._watch.should_withdraw(time.monotonic(), self._peer_health()):
                await self._sit_out(rest)
                rest = min(2 * rest, 600)  # A fault that probes miss must not make it flap.
            await asyncio.sleep(REPORT_SECONDS)

    async def _sit_out(self, rest: float) -> None:
        log.warning(
            "Withdrawing: acceptance is %.0f%%, far below the lane's", 100 * (self._watch.acceptance or 0)
        )
        await self._set_withdrawn(True)
        probed, due = None, time.monotonic() + rest
        while not should_return(probed, self._peer_health()):
            await asyncio.sleep(REPORT_SECONDS)
            if time.monotonic() >= due and self.is_idle():
                probed, due = await self._probe(), time.monotonic() + rest
        if not self._leaving:
            log.info("Back in lane %s", self._lane.name)
            self._watch.forget()
            await self._set_withdrawn(False)

    async def _set_withdrawn(self, withdrawn: bool) -> None:
        self._withdrawn = withdrawn
        while True:
            try:
                for membership in self._memberships:
                    await (membership.withdraw() if self._withdrawn else membership.resume())
                return
            except Exception:  # etcd is away, or the worker is about to register again.
                await asyncio.sleep(REPORT_SECONDS)

    async def _probe(self) -> float:
        if not self._card.engine.can_prefill:
            return 1.0  # It can run no prompt of its own, so real requests must be the probe.
        self._engine.set_policy(DepthPolicy(depth=1))  # The governor has given up on this drafter by now.
        try:
            return await probe(self._engine, self._card.engine)
        finally:
            self._engine.set_policy(self._policy)

    def _peer_health(self) -> list[Health]:
        return [peer.health for peer in self._peers.live(time.monotonic()) if peer.worker != self._id]


def _or(value: int | None, word: str) -> int | str:
    return word if value is None else value
