"""The secret that shows a worker that a request comes from its own cluster. Nobody has to set it.

The first component to start makes it and stores it in etcd, so whoever may read etcd may use the workers.
"""

import asyncio
import hmac
import math
import secrets
import time
from contextlib import suppress

import aetcd

from draftlane.cluster.etcd import RETRY_SECONDS, Etcd
from draftlane.errors import DraftlaneError

OVERLAP_SECONDS = 60
"""How long a secret still counts after another has replaced it. Peers learn of the new one meanwhile."""

_KEY = b"draftlane/secret"
_METADATA_KEY = "draftlane-secret"


class ClusterSecret:
    def __init__(self, value: str | None = None) -> None:
        self.value = self._former = value or secrets.token_hex()
        self._former_until = -math.inf

    def metadata(self) -> dict[str, str]:
        """For a request's `Context`. Dynamo takes it to the prefill worker, and along with a migration."""
        return {_METADATA_KEY: self.value}

    def is_in(self, metadata: dict[str, str], now: float) -> bool:
        offered = metadata.get(_METADATA_KEY, "").encode()
        if hmac.compare_digest(offered, self.value.encode()):
            return True
        return now < self._former_until and hmac.compare_digest(offered, self._former.encode())

    def adopt(self, value: str, now: float) -> None:
        if value != self.value:
            self._former, self._former_until, self.value = self.value, now + OVERLAP_SECONDS, value


async def fetch_secret(etcd: Etcd) -> ClusterSecret:
    async with etcd.client() as client:
        return ClusterSecret(await _stored_or(client, secrets.token_hex()))


async def follow_secret(etcd: Etcd, secret: ClusterSecret) -> None:
    """Keeps `secret` equal to etcd's until it is cancelled. An etcd that has lost its own is given ours."""
    while True:
        with suppress(DraftlaneError):
            async with etcd.client() as client:
                changes = await client.watch(_KEY)  # Before the read, so that none is missed.
                secret.adopt(await _stored_or(client, secret.value), time.monotonic())
                async for change in changes:
                    if not change.kv.value:
                        break  # This connection's token may have expired by now.
                    secret.adopt(change.kv.value.hex(), time.monotonic())
        await asyncio.sleep(RETRY_SECONDS)


async def _stored_or(client: aetcd.Client, offer: str) -> str:
    """Of the components that find no secret, the first to write wins. etcd holds it as raw bytes."""
    steps = client.transactions
    while (stored := await client.get(_KEY)) is None or not stored.value:
        is_unchanged = steps.mod(_KEY) == (stored.mod_revision if stored else 0)
        await client.transaction([is_unchanged], [steps.put(_KEY, bytes.fromhex(offer))], [])
    return str(stored.value.hex())
