"""An aggregated or decode worker: a member of one lane, under that lane's policy."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.rpc import WorkerRpc, serve_rpc
from draftlane.cluster.dynamo.runtime import Session
from draftlane.cluster.messages import REPORT_SECONDS, WorkerReport
from draftlane.cluster.policy import UnreadablePolicy
from draftlane.cluster.tasks import background
from draftlane.engines.base import Engine
from draftlane.planning.kv_format import Role
from draftlane.speculation.depth import DepthPolicy
from draftlane.worker.base import Worker
from draftlane.worker.dynamo.membership import join_namespace
from draftlane.worker.dynamo.standby_prefill import join_as_standby
from draftlane.worker.former_names import former_policy
from draftlane.worker.kv_handoff import HandoffRedeemer
from draftlane.worker.peers import check_against_peers, find_peers
from draftlane.worker.policy_follower import PolicyFollower
from draftlane.worker.quarantine.watchdog import AcceptanceWatchdog
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)

_QUEUE_LIMITS = ("max-num-queued-reqs", "max-num-queued-tokens")


class LaneWorker(Worker):
    def __init__(self, cluster: Cluster, engine: Engine, model: ModelRegistration) -> None:
        super().__init__(cluster, engine, model)
        self._lane = model.lane()
        self._identity, self._settings = model.identity.describe(), model.settings()
        self._policy = PolicyFollower(cluster.policies, self._lane, engine, DepthPolicy(model.plan.depth))
        window = model.config.acceptance_window
        self._watchdog = AcceptanceWatchdog(self, engine, model.engine, self._policy, window)
        self._withdrawn = False

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        await self._prepare_to_join()
        async with (
            background(self._policy.follow()),
            self._cluster.keep_registered(self._register),
            background(self._watch_acceptance()),
        ):
            yield

    async def set_withdrawn(self, withdrawn: bool) -> None:
        self._withdrawn = withdrawn
        if not withdrawn:
            log.info("Back in lane %s", self._lane.name)
        while True:
            try:
                for membership in self._memberships:
                    await (membership.withdraw() if withdrawn else membership.resume())
                return
            except Exception:  # etcd is away, or the worker is about to register again.
                await asyncio.sleep(REPORT_SECONDS)

    async def _prepare_to_join(self) -> None:
        model, weight = self._model, self._model.config.weight
        peers = await find_peers(self._cluster, self._lane)
        check_against_peers(model, peers)
        try:
            if peers:
                await self._policy.join_lane(weight)
            else:
                await self._policy.start_lane(weight, await former_policy(self._cluster.policies, model))
        except UnreadablePolicy:  # Following it gives a warning.
            if weight is not None:
                raise

    @asynccontextmanager
    async def _join_lanes(self, session: Session) -> AsyncIterator[None]:
        model, lane = self._model, self._lane
        redeemer = None
        if model.plan.role is Role.DECODE:
            redeemer = HandoffRedeemer(await WorkerRpc.connect(session))
        generate = partial(self._handler.generate, redeemer)
        async with background(serve_rpc(session)), AsyncExitStack() as stack:
            if not self.is_leaving:
                for namespace, name in self._names().items():
                    joining = join_namespace(session, namespace, name, model, generate)
                    self._memberships.append(await stack.enter_async_context(joining))
                if model.plan.role is Role.DECODE:
                    joining = join_as_standby(session, lane, model, self._handler.in_flight)
                    self._memberships.append(await stack.enter_async_context(joining))
                log.info("Worker %s serves %s in lane %s", self.id, lane.model, lane.name)
            if self._withdrawn:
                for membership in self._memberships:
                    await membership.withdraw()
            yield

    def _names(self) -> dict[str, str]:
        """The model's name in each Dynamo namespace that this worker serves."""
        names = {self._lane.namespace: self._lane.address}
        if self._model.config.shared_namespace:
            names[self._model.config.shared_namespace] = self._lane.model
        return names

    def _describe(self, **heartbeat: Any) -> WorkerReport:
        speculation = self._model.plan.speculation
        return WorkerReport(
            **heartbeat,
            lane=self._lane.model_copy(update={"weight": self._policy.weight}),
            max_depth=speculation.max_depth if speculation and not self._lane.sets_own_depth else 0,
            max_batch_size=self._model.engine.max_batch_size,
            limits_its_queue=bool(self._model.plan.engine_flags.only(*_QUEUE_LIMITS)),
            setup=self._model.engine.setup,
            policy=self._policy.depth,
            latency=self._handler.meter.snapshot(),
            health=self._watchdog.health(self._withdrawn),
            identity=self._identity,
            settings=self._settings,
        )

    async def _watch_acceptance(self) -> None:
        """A sharp drop in a model drafter's means a fault. A lookup's swings with the prompts."""
        speculation = self._model.plan.speculation
        if self._model.config.acceptance_window and speculation and speculation.method.has_weights:
            await self._cluster.bus.subscribe(self._lane.subject, self._watchdog.on_report)
            await self._watchdog.run()
