"""One HTTP request and its response, over ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping
from typing import Any, TypeVar

from pydantic_core import to_json

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.record import RequestRecord, request_id

EVENT_STREAM = "text/event-stream"

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
Result = TypeVar("Result")

CLIENT_LEFT = 499
"""As nginx logs it."""


class ClientLeft(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.query: bytes = scope.get("query_string", b"")
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.record = RequestRecord(request_id(self.headers.get(b"x-request-id", b"")))
        self.status = CLIENT_LEFT
        """For the log. A stream that does not reach its end has that of its error, or `CLIENT_LEFT`."""
        self.started = self._has_ended = False
        self._has_unread_body = self.method != "GET"
        self._receive, self._send = receive, send
        self._response_headers: dict[bytes, bytes] = {b"x-request-id": self.record.id.encode()}

    async def body(self, limit: int, charge: Callable[[int], None] = lambda size: None) -> bytes:
        """`charge` is told the size of each part, and may refuse it."""
        body, announced = bytearray(), int(self.headers.get(b"content-length", 0))
        while max(announced, len(body)) <= limit:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientLeft
            self._has_unread_body = message["more_body"]
            charge(len(message["body"]))
            body += message["body"]
            if not message["more_body"] and len(body) <= limit:
                return bytes(body)
        raise ApiError.over_limit(413, f"The body is larger than {limit} bytes", "max_body_bytes")

    async def while_connected(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Cancels `work` and raises `ClientLeft` if the connection closes. Read the body first."""
        answer, left = asyncio.create_task(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait((answer, left), return_when=asyncio.FIRST_COMPLETED)
            if answer.done() or self._has_ended:
                return await answer
            self.status = CLIENT_LEFT
            raise ClientLeft
        finally:
            answer.cancel()
            left.cancel()

    def set_header(self, name: str, value: str) -> None:
        self._response_headers[name.encode()] = value.encode()

    async def start(self, status: int, content_type: str) -> None:
        self.started, self.status = True, status
        self.set_header("content-type", content_type)
        await self._send(
            {"type": "http.response.start", "status": status, "headers": [*self._response_headers.items()]}
        )

    def write(self, data: bytes, last: bool = False) -> Awaitable[None]:
        """Waits while the client is not reading."""
        self._has_ended = last
        return self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def respond(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None:
        self.set_header("content-length", str(len(body)))
        await self.start(status, content_type)
        if self._has_unread_body and b"close" in self.headers.get(b"connection", b"").lower():
            # Closing on a client that is still sending would reset its connection, and lose this answer.
            await self.write(body)
            while (await self._receive()).get("more_body"):
                pass
            body = b""
        await self.write(body, last=True)

    async def respond_json(self, value: object, status: int = 200) -> None:
        await self.respond(to_json(value), status)

    async def fail(self, error: ApiError) -> None:
        """A status where that is still possible, else an error event that ends the stream."""
        anthropic = self.path.startswith("/v1/messages")
        if self.started:
            self.status = error.status
            name = b"event: error\n" if anthropic or self.path == "/v1/responses" else b""
            await self.write(name + b"data: " + to_json(error.body(anthropic)) + b"\n\n", last=True)
        else:
            if error.status in (429, 503):
                self.set_header("retry-after", str(error.retry_after))
            await self.respond_json(error.body(anthropic), error.status)
