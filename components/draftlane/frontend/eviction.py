"""Removes dead and frozen workers from etcd.

Leases are long, to ride out an outage of etcd, so a dead worker's would draw requests for minutes. It takes
two signs: silence on a bus that works, and no answer when asked. A worker that was alive registers again.
"""

import asyncio
import logging
import time

from draftlane.cluster.bus import Bus
from draftlane.cluster.dynamo.rpc import WorkerRpc
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.messages import REPORT_SECONDS
from draftlane.frontend.registry import LaneRegistry

log = logging.getLogger(__name__)

SUSPECT_SECONDS = 3 * REPORT_SECONDS


async def evict_the_dead(rpc: WorkerRpc, registry: LaneRegistry, bus: Bus, etcd: Etcd) -> None:
    suspects: set[int] = set()

    async def examine(lease: int) -> None:
        if await rpc.call(lease, {}) is None and bus.connected and await etcd.revoke(lease):
            log.warning("Worker %s neither reports nor answers, and is evicted", registry.forget(lease))
        await asyncio.sleep(SUSPECT_SECONDS)
        suspects.remove(lease)

    known: set[int] = set()  # A newcomer gets one round in which to report.
    async with asyncio.TaskGroup() as examinations:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            before, known = known, set(rpc.registered())
            heard = registry.leases_reported_since(time.monotonic() - SUSPECT_SECONDS)
            for lease in (before & known) - heard - suspects if bus.connected else ():
                suspects.add(lease)
                examinations.create_task(examine(lease))
