"""Our own connection to etcd, for policy and leases. Dynamo has another, for discovery."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import aetcd
import grpc
from aetcd import rpc
from aetcd.exceptions import InvalidArgumentError, PreconditionFailedError, UnauthenticatedError
from aetcd.watcher import Watcher

from draftlane.cluster.settings import EtcdTls, Login
from draftlane.errors import DraftlaneError

ETCD_SECONDS = 3
RETRY_SECONDS = 0.5

_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    # A watch on a node that has vanished would otherwise wait for good.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
}
_REFUSALS = (InvalidArgumentError, UnauthenticatedError, PreconditionFailedError)


class Etcd:
    def __init__(self, urls: tuple[str, ...], login: Login, tls: EtcdTls | None = None) -> None:
        self._urls, self._login, self._tls = urls, login, tls

    @asynccontextmanager
    async def client(self) -> AsyncIterator[aetcd.Client]:
        """A new connection to the first member that answers. So its token is fresh, too."""
        try:
            async with AsyncExitStack() as stack:
                yield await self._connect(stack)
        except aetcd.ClientError as error:
            raise DraftlaneError(self._explain(error)) from None

    async def answers(self) -> bool:
        try:
            async with self.client():
                return True
        except DraftlaneError:
            return False

    async def _connect(self, stack: AsyncExitStack) -> aetcd.Client:
        for url in self._urls:
            parts = urlsplit(url if "//" in url else f"//{url}")
            host, port, login = parts.hostname, parts.port or 2379, self._login
            client = aetcd.Client(host, port, login.username, login.password, ETCD_SECONDS, _OPTIONS)
            if self._tls is not None:
                _open_tls_channel(client, f"{host}:{port}", self._tls)
            stack.push_async_callback(_close, client)
            try:
                await client.get(b"draftlane/")
            except aetcd.ClientError as error:
                problem = error
            else:
                return client
        raise problem

    def _explain(self, error: Exception) -> str:
        addresses = ", ".join(self._urls)
        if "database space exceeded" in str(error):
            return (
                f"etcd at {addresses} is full (NOSPACE) and takes no writes. "
                "Free space with `etcdctl compact` and `etcdctl defrag`, then run `etcdctl alarm disarm`."
            )
        if isinstance(error, _REFUSALS) or "permission denied" in str(error):
            login = "ETCD_AUTH_CLIENT_CERT" if self._tls else "ETCD_AUTH_USERNAME and ETCD_AUTH_PASSWORD"
            return f"etcd at {addresses} refuses us ({error}). Check {login}."
        if self._tls is not None:  # A certificate that either side rejects looks like a lost connection.
            return (
                f"Cannot reach etcd at {addresses} over TLS ({error}). Check that it runs, and "
                "ETCD_AUTH_CA, ETCD_AUTH_CLIENT_CERT and ETCD_AUTH_CLIENT_KEY."
            )
        return (
            f"Cannot reach etcd at {addresses} ({type(error).__name__}). "
            "Start it, set ETCD_ENDPOINTS, or use `draftlane serve`, which needs no servers."
        )


async def _close(client: aetcd.Client) -> None:
    await asyncio.shield(client.close())  # It would swallow our own task's cancellation.


def _open_tls_channel(client: aetcd.Client, target: str, tls: EtcdTls) -> None:
    """In place of `client.connect`, since aetcd 1.0 opens only plain channels."""
    credentials = grpc.ssl_channel_credentials(
        tls.authority.encode(), tls.key.encode(), tls.certificate.encode()
    )
    channel = client.channel = rpc.secure_channel(target, credentials, list(_OPTIONS.items()))
    client.kvstub, client.leasestub = rpc.KVStub(channel), rpc.LeaseStub(channel)
    client._watcher = Watcher(rpc.WatchStub(channel), timeout=ETCD_SECONDS)
    client._connected.set()
