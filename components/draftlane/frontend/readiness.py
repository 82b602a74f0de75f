"""Whether a load balancer should send this frontend traffic. Pure: the caller supplies the time."""

import math

from draftlane.cluster.registry import SILENCE_SECONDS
from draftlane.frontend.registry import LaneRegistry

CATCH_UP_SECONDS = 30
"""How long a new frontend that can serve one lane stays unready for the sake of the others."""


class Readiness:
    def __init__(self, registry: LaneRegistry) -> None:
        self._registry = registry
        self._disconnected_at = -math.inf
        self._caught_up_at = math.inf

    def update(self, now: float, bus_connected: bool) -> None:
        """Call whenever the registry has learned which lanes can be reached."""
        if not bus_connected:
            self._disconnected_at = now
        if not self._registry.reachable or self._caught_up_at <= now:
            return
        # The frontend takes lanes up one by one, and must not get the traffic for the rest too early.
        if any(lane.address not in self._registry.reachable for lane in self._registry.reporting_lanes()):
            self._caught_up_at = min(self._caught_up_at, now + CATCH_UP_SECONDS)
        else:
            self._caught_up_at = now

    def is_ready(self, now: float, bus_connected: bool) -> bool:
        """etcd can list a worker that is dead. Its silence tells, once the bus has worked for a while."""
        if now < self._caught_up_at:
            return False
        if not bus_connected or now < self._disconnected_at + SILENCE_SECONDS:
            return bool(self._registry.reachable)
        reporting = self._registry.reporting_lanes()
        return any(lane.address in self._registry.reachable for lane in reporting)
