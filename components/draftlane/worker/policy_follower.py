"""Gives a new lane its first policy, and applies a lane's stored policy to this worker's engine."""

import logging

from draftlane.cluster.messages import Lane
from draftlane.cluster.policy import LanePolicy, PolicyStore
from draftlane.engines.base import Engine
from draftlane.speculation.depth import DepthPolicy

log = logging.getLogger(__name__)


class PolicyFollower:
    def __init__(self, store: PolicyStore, lane: Lane, engine: Engine, launched: DepthPolicy) -> None:
        self._store, self._lane, self._engine, self._launched = store, lane, engine, launched
        self.depth = launched
        self.weight: float | None = None
        """It goes on in reports, so routers need no etcd, and frontends keep it without NATS."""

    async def start_lane(self, weight: float | None, inherited: LanePolicy | None) -> None:
        """For a lane's first worker. Call it before joining, so that no request comes in ahead of it."""
        record = await self._store.get(self._lane)
        if not record.is_stored:
            first = inherited
            if first is None and weight is not None:
                first = LanePolicy(weight=weight)
            if first is not None:
                record = await self._store_unless_present(first)
        self.weight = record.weight
        self._warn_if_ignored(weight, "has a stored policy")

    async def join_lane(self, weight: float | None) -> None:
        """For a worker that joins a running lane. It changes no policy."""
        self.weight = (await self._store.get(self._lane)).weight
        self._warn_if_ignored(weight, "is already running")

    async def follow(self) -> None:
        async for record in self._store.follow(self._lane):
            self.weight = record.weight
            policy = record.over(self._launched)
            if policy != self.depth and self._lane.sets_own_depth:
                log.warning("The lane's depth policy has no effect: the upstream worker sets its own depth")
            elif policy != self.depth:
                depth = "auto" if policy.depth is None else policy.depth
                ceiling = "none" if policy.max_depth is None else policy.max_depth
                log.info("Policy: depth %s, ceiling %s", depth, ceiling)
                self._engine.set_policy(policy)
                self.depth = policy

    async def _store_unless_present(self, policy: LanePolicy) -> LanePolicy:
        return await self._store.update(self._lane, lambda present: present if present.is_stored else policy)

    def _warn_if_ignored(self, weight: float | None, reason: str) -> None:
        if weight is None or weight == self.weight:
            return
        present = "no weight" if self.weight is None else f"a weight of {100 * self.weight:g}%"
        log.warning(
            "--weight %g%% is ignored: lane %s %s, with %s. Change that with `draftlane policy`, "
            "or give this worker a lane of its own with --lane NAME.",
            100 * weight,
            self._lane.name,
            reason,
            present,
        )
