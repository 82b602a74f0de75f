"""What we do to the etcd leases under which Dynamo registers components.

Each lease has one key of ours, which is empty while all is well. An eviction moves the lease's other keys
into it. If their owner is alive after all, it puts them back; if not, they expire with the lease.
"""

import asyncio
import json
import logging
from contextlib import suppress

import aetcd

from draftlane.cluster.etcd import RETRY_SECONDS, Etcd
from draftlane.errors import DraftlaneError

log = logging.getLogger(__name__)

_PROBE_KEY = b"draftlane/write-probe"


class Leases:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd

    async def check_writable(self) -> None:
        """Raises with the cause if etcd is away or full. It stores nothing: the key never exists."""
        async with self._etcd.client() as client:
            steps = client.transactions
            await client.transaction([steps.version(_PROBE_KEY) < 0], [steps.put(_PROBE_KEY, b"")], [])

    async def is_alive(self, lease: int) -> bool:
        async with self._etcd.client() as client:
            return bool((await client.get_lease_info(lease, keys=False)).TTL >= 0)

    async def revoke(self, lease: int) -> bool:
        """Removes all that a component has registered. False if it is gone already, or etcd is away."""
        try:
            async with self._etcd.client() as client:
                await client.revoke_lease(lease)
        except DraftlaneError:
            return False
        return True

    async def evict(self, lease: int) -> bool:
        """Hides all that a worker has registered. False if that is done already, or etcd is away."""
        # A full etcd cannot store the keys, and a worker that has just started would not put them back.
        with suppress(DraftlaneError):
            async with self._etcd.client() as client:
                keys = set((await client.get_lease_info(lease)).keys)
                if _stash_key(lease) in keys:
                    return await _stash(client, lease, keys - {_stash_key(lease)})
        return await self.revoke(lease)

    async def undo_evictions(self, lease: int) -> None:
        """Runs in the lease's owner until it is cancelled."""
        while True:
            with suppress(DraftlaneError):
                async with self._etcd.client() as client:
                    changes = await client.watch(_stash_key(lease))  # Before the read, so none is missed.
                    await _unstash(client, lease)
                    async for change in changes:
                        if change.kv.value:
                            break  # This connection's token may have expired by now.
            await asyncio.sleep(RETRY_SECONDS)


def _stash_key(lease: int) -> bytes:
    return f"draftlane/evicted/{lease:x}".encode()


async def _stash(client: aetcd.Client, lease: int, keys: set[bytes]) -> bool:
    steps, stash = client.transactions, _stash_key(lease)
    _, found = await client.transaction([], [steps.get(key) for key in keys], [])
    entries = {stored.key.decode(): value.decode() for matches in found for value, stored in matches}
    moves = [steps.put(stash, json.dumps(entries).encode(), lease), *(steps.delete(key) for key in keys)]
    succeeded, _ = await client.transaction([steps.value(stash) == b""], moves, [])
    return bool(succeeded)


async def _unstash(client: aetcd.Client, lease: int) -> None:
    steps, stash = client.transactions, _stash_key(lease)
    stored = await client.get(stash)
    if stored is None:
        await client.put(stash, b"", lease)
    elif stored.value:
        entries = json.loads(stored.value).items()
        puts = [steps.put(key.encode(), value.encode(), lease) for key, value in entries]
        await client.transaction([], [*puts, steps.put(stash, b"", lease)], [])
        log.warning("A frontend took this worker for dead. It is registered again")
