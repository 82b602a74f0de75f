"""Removes dead and frozen workers from etcd.

Leases are long, to ride out an outage of etcd, so a dead worker's would draw requests for minutes. It takes
two signs: no reports, and no answer to a ping. A frontend that is short of CPU, or cut off, sees both in
healthy workers. So it also has to show that it would have received a report, had there been one.
"""

import asyncio
import logging
import time

from draftlane.cluster.bus import Bus
from draftlane.cluster.dynamo.rpc import WorkerRpc
from draftlane.cluster.leases import Leases
from draftlane.cluster.messages import REPORT_SECONDS
from draftlane.cluster.settings import stall_seconds
from draftlane.frontend.registry import LaneRegistry

log = logging.getLogger(__name__)

SUSPECT_SECONDS = 3 * REPORT_SECONDS
LISTEN_SECONDS = 2 * REPORT_SECONDS
ROUND_TRIP_SECONDS = 1


class Evictor:
    def __init__(self, rpc: WorkerRpc, registry: LaneRegistry, bus: Bus, leases: Leases) -> None:
        self._rpc, self._registry, self._bus, self._leases = rpc, registry, bus, leases
        self._suspects: set[int] = set()

    async def run(self) -> None:
        registered: set[int] = set()
        async with asyncio.TaskGroup() as examinations:
            while True:
                await asyncio.sleep(REPORT_SECONDS)
                before, registered = registered, set(self._rpc.registered())
                if not self._bus.connected:
                    continue
                since = time.monotonic() - SUSPECT_SECONDS
                # A newcomer gets one round in which to report.
                silent = (before & registered) - self._registry.leases_reported_since(since)
                for lease in silent - self._suspects:
                    self._suspects.add(lease)
                    examinations.create_task(self._examine(lease, since))

    async def _examine(self, lease: int, silent_since: float) -> None:
        if await self.is_dead(lease, silent_since) and await self._leases.evict(lease):
            log.warning("Worker %s neither reports nor answers, and is evicted", self._registry.forget(lease))
        await asyncio.sleep(SUSPECT_SECONDS)
        self._suspects.remove(lease)

    async def is_dead(self, lease: int, silent_since: float) -> bool:
        """It ends at about the time when a frozen worker's streams migrate, so that they avoid its node."""
        if await self._rpc.call(lease, {}, stall_seconds() - SUSPECT_SECONDS - LISTEN_SECONDS) is not None:
            return False
        return await self._listen() and lease not in self._registry.leases_reported_since(silent_since)

    async def _listen(self) -> bool:
        """Waits for a report from every live worker. False if this process could have missed one."""
        started = time.monotonic()
        if not await self._bus.flush(ROUND_TRIP_SECONDS):
            return False
        await asyncio.sleep(LISTEN_SECONDS)
        if not await self._bus.flush(ROUND_TRIP_SECONDS):
            return False
        was_stalled = time.monotonic() - started > LISTEN_SECONDS + ROUND_TRIP_SECONDS
        return not was_stalled
