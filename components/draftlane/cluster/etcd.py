"""Our own connection to etcd, for policy and leases. Dynamo has another, for discovery."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import urlsplit

import aetcd
from aetcd.exceptions import InvalidArgumentError, PreconditionFailedError, UnauthenticatedError

from draftlane.cluster.settings import Login
from draftlane.errors import DraftlaneError

ETCD_SECONDS = 3

_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    # A watch on a node that has vanished would otherwise wait for good.
    "grpc.keepalive_time_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
}
_REFUSALS = (InvalidArgumentError, UnauthenticatedError, PreconditionFailedError)


class Etcd:
    def __init__(self, urls: tuple[str, ...], login: Login) -> None:
        self._urls, self._login = urls, login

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

    async def revoke(self, lease: int) -> bool:
        """Removes all that a component has registered. False if it is gone already, or etcd is away."""
        try:
            async with self.client() as client:
                await client.revoke_lease(lease)
        except DraftlaneError:
            return False
        return True

    async def _connect(self, stack: AsyncExitStack) -> aetcd.Client:
        for url in self._urls:
            parts = urlsplit(url if "//" in url else f"//{url}")
            client = aetcd.Client(
                parts.hostname,
                parts.port or 2379,
                self._login.username,
                self._login.password,
                ETCD_SECONDS,
                _OPTIONS,
            )
            stack.push_async_callback(client.close)
            try:
                await client.get(b"draftlane/")
            except aetcd.ClientError as error:
                problem = error
            else:
                return client
        raise problem

    def _explain(self, error: Exception) -> str:
        place = ", ".join(self._urls)
        if isinstance(error, _REFUSALS) or "permission denied" in str(error):
            return f"etcd at {place} refuses us ({error}). Check ETCD_AUTH_USERNAME and ETCD_AUTH_PASSWORD."
        return (
            f"Cannot reach etcd at {place} ({type(error).__name__}). "
            "Start it, set ETCD_ENDPOINTS, or use `draftlane serve`, which needs no servers."
        )
