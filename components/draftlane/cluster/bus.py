"""Reports and lane picks: over NATS between processes, or in memory within one."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from fnmatch import fnmatchcase
from typing import Protocol

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

from draftlane.cluster.settings import Servers
from draftlane.errors import DraftlaneError

log = logging.getLogger(__name__)

CONNECT_SECONDS = 5


class Bus(Protocol):
    """Delivery is at most once. No method raises because a peer or the server is away."""

    @property
    def connected(self) -> bool: ...

    async def flush(self, timeout: int) -> bool:
        """A round trip to the server. If it succeeds, all that the server had for us has arrived."""

    async def publish(self, subject: str, data: bytes) -> None: ...

    async def subscribe(self, subject: str, receive: Callable[[bytes], None]) -> None: ...

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        """The reply of one responder, or None if there is none in time."""

    async def reply(self, subject: str, respond: Callable[[bytes], bytes]) -> None: ...


class MemoryBus:
    connected = True

    def __init__(self) -> None:
        self._receivers: list[tuple[str, Callable[[bytes], None]]] = []
        self._responders: dict[str, Callable[[bytes], bytes]] = {}

    async def flush(self, timeout: int) -> bool:
        return True

    async def publish(self, subject: str, data: bytes) -> None:
        self.deliver(subject, data)

    def deliver(self, subject: str, data: bytes) -> None:
        for pattern, receive in self._receivers:
            if fnmatchcase(subject, pattern):
                receive(data)

    async def subscribe(self, subject: str, receive: Callable[[bytes], None]) -> None:
        self._receivers.append((subject, receive))

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        respond = self._responders.get(subject)
        return respond(data) if respond else None

    async def reply(self, subject: str, respond: Callable[[bytes], bytes]) -> None:
        self._responders[subject] = respond


class NatsBus:
    def __init__(self, client: Client) -> None:
        self._client = client

    @property
    def connected(self) -> bool:
        return self._client.is_connected

    async def flush(self, timeout: int) -> bool:
        if self.connected:
            with suppress(nats.errors.Error):
                await self._client.flush(timeout)
                return True
        return False

    async def publish(self, subject: str, data: bytes) -> None:
        if self.connected:  # Otherwise the client would queue it, and a stale report is worse than none.
            with suppress(nats.errors.Error):
                await self._client.publish(subject, data)

    async def subscribe(self, subject: str, receive: Callable[[bytes], None]) -> None:
        async def deliver(message: Msg) -> None:
            receive(message.data)

        await self._client.subscribe(subject, cb=deliver)

    async def request(self, subject: str, data: bytes, timeout: float) -> bytes | None:
        if self.connected:
            with suppress(nats.errors.Error):
                return (await self._client.request(subject, data, timeout)).data
        return None

    async def reply(self, subject: str, respond: Callable[[bytes], bytes]) -> None:
        async def on_request(message: Msg) -> None:
            await self.publish(message.reply, respond(message.data))

        await self._client.subscribe(subject, queue=subject, cb=on_request)


@asynccontextmanager
async def connect_nats(servers: Servers) -> AsyncIterator[NatsBus]:
    client, login, addresses = Client(), servers.nats_login, ", ".join(servers.nats)
    tls = servers.nats_tls.context() if servers.nats_tls else None
    last_error: Exception | None = None

    async def on_error(error: Exception) -> None:
        nonlocal last_error
        if not _is_refusal(last_error):
            last_error = error
        log.log(logging.WARNING if client.is_connected else logging.DEBUG, "NATS: %s", error)

    async def on_disconnect() -> None:
        if not client.is_closed:
            log.warning("Lost NATS; serving from what is already known, and reconnecting")

    async def on_reconnect() -> None:
        log.info("NATS is back")

    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            await client.connect(
                list(servers.nats),
                user=login.username,
                password=login.password,
                token=login.token,
                tls=tls,
                max_reconnect_attempts=-1,
                reconnect_time_wait=1,
                ping_interval=5,  # A server that is frozen or cut off closes nothing.
                error_cb=on_error,
                disconnected_cb=on_disconnect,
                reconnected_cb=on_reconnect,
            )
    except (OSError, nats.errors.Error) as error:
        if _is_refusal(last_error or error):
            raise DraftlaneError(
                f"NATS at {addresses} refuses us. "
                "Check NATS_AUTH_TOKEN, or NATS_AUTH_USERNAME and NATS_AUTH_PASSWORD."
            ) from None
        if tls is not None or isinstance(last_error, ssl.SSLError):
            raise DraftlaneError(
                f"Cannot reach NATS at {addresses} over TLS ({last_error or error}). Check that it runs, and "
                "NATS_TLS_CA_CERT_PATH, NATS_TLS_CLIENT_CERT_PATH and NATS_TLS_CLIENT_KEY_PATH."
            ) from None
        raise DraftlaneError(
            f"Cannot reach NATS at {addresses} ({last_error or error}). "
            "Start it, set NATS_SERVER, or use `draftlane serve`, which needs no servers."
        ) from None
    try:
        yield NatsBus(client)
    finally:
        await client.close()


def _is_refusal(error: Exception | None) -> bool:
    return "authorization" in str(error).lower()
