"""The HTTP client of every tool. It speaks to a Draftlane frontend, and to any OpenAI-compatible server."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

import aiohttp
import msgspec

from draftlane.cluster.status import Depth, PolicyStatus, Status
from draftlane.errors import DraftlaneError

STATUS_PATH = "/draftlane/status"
POLICY_PATH = "/draftlane/policy"
CONNECT_SECONDS = 30
MAX_EVENT_BYTES = 2**25
"""The last event of `/v1/responses` repeats the instructions, the tools and the whole answer."""

T = TypeVar("T")


class HttpError(DraftlaneError):
    """The server answered with an error, and this is its message."""

    def __init__(self, status: int, body: Any) -> None:
        super().__init__(body["error"]["message"])
        self.status = status
        self.code = body["error"].get("code")


class Unreachable(DraftlaneError):
    """Nothing answered, or what answered does not speak this API."""


@asynccontextmanager
async def connect(
    url: str,
    api_key: str | None = None,
    *,
    is_private: bool = False,
    timeout: float | None = None,
    proxy: str | None = None,
) -> AsyncIterator["Client"]:
    """`timeout` is the longest silence in seconds. There is none by default, as an answer can take minutes.

    A private server is one that this process started. Its certificate, if it has one, is not checked,
    because that names the host that its clients use.
    """
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=not is_private),
        headers={"authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=timeout),
        proxy=proxy,
        read_bufsize=MAX_EVENT_BYTES,
    ) as session:
        yield Client(session, url, is_private)


class Client:
    """Every call raises `HttpError` or `Unreachable` when it fails."""

    def __init__(self, session: aiohttp.ClientSession, url: str, is_private: bool) -> None:
        self._session = session
        self.url = url
        self._is_private = is_private

    async def is_ready(self) -> bool:
        try:
            async with self._request("GET", "/health"):
                return True
        except DraftlaneError:
            return False

    async def models(self) -> list[str]:
        return [model["id"] for model in (await self.call("GET", "/v1/models"))["data"]]

    async def status(self) -> Status:
        return self.parse(await self.call("GET", STATUS_PATH), Status)

    async def policies(self) -> list[PolicyStatus]:
        return self._parse_policies(await self.call("GET", POLICY_PATH))

    async def change_policy(
        self, model: str | None, lane: str | None, **settings: Depth | float | None
    ) -> list[PolicyStatus]:
        """A setting that is left out stays as it is. None resets it."""
        answer = await self.call("PATCH", POLICY_PATH, {"model": model, "lane": lane, **settings})
        return self._parse_policies(answer)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        async with self._request(method, path, body) as response:
            return await response.json()

    async def events(self, path: str, body: object) -> AsyncGenerator[Any, None]:
        """The server-sent events of a streamed answer."""
        async with self._request("POST", path, body) as response:
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise HttpError(response.status, event)
                yield event

    def parse(self, answer: object, model: type[T]) -> T:
        """Fields that a later release added are ignored."""
        with self._translating_errors():
            return msgspec.convert(answer, model)

    def _parse_policies(self, answer: Any) -> list[PolicyStatus]:
        with self._translating_errors():
            return self.parse(answer["lanes"], list[PolicyStatus])

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        with self._translating_errors():
            async with self._session.request(method, self.url + path, json=body) as response:
                if not response.ok:
                    raise HttpError(response.status, await response.json())
                yield response

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, msgspec.ValidationError, KeyError, TypeError, ValueError) as error:
            raise Unreachable(self._describe_failure(error)) from None

    def _describe_failure(self, error: Exception) -> str:
        cause: object = error
        if isinstance(error, aiohttp.ClientConnectorError):
            cause = error.os_error
        if isinstance(cause, ConnectionRefusedError):  # asyncio words it "Connect call failed".
            cause = "connection refused"
        if self._is_private:
            return (
                f"The server that this command started has stopped answering ({cause}). "
                "It may have run out of memory; its log has the cause."
            )
        fix = "Start one, or give --url"
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            fix = "Name its certificate or authority in SSL_CERT_FILE"
        if isinstance(error, aiohttp.ServerDisconnectedError) and self.url.startswith("http:"):
            fix = "If it uses TLS, give --url with https://"
        return f"No Draftlane frontend answers at {self.url} ({cause}). {fix}."
