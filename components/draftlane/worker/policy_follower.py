"""Applies a lane's stored policy to this worker's engine."""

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

    async def set_first_weight(self, weight: float) -> None:
        """Call it before joining, so that no request comes in ahead of it. A stored policy stands."""
        first = LanePolicy(weight=weight)
        record = await self._store.update(self._lane, lambda present: present if present.is_stored else first)
        self.weight = record.weight

    async def follow(self) -> None:
        async for record in self._store.follow(self._lane):
            self.weight = record.weight
            policy = record.over(self._launched)
            if policy != self.depth:
                depth = "auto" if policy.depth is None else policy.depth
                ceiling = "none" if policy.max_depth is None else policy.max_depth
                log.info("Policy: depth %s, ceiling %s", depth, ceiling)
                self._engine.set_policy(policy)
                self.depth = policy
