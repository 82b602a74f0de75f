"""uvicorn's HTTP protocol, with limits on how long it waits for a client and on the size of headers."""

import asyncio
from http import HTTPStatus

from pydantic_core import to_json
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import MAX_HEADER_BYTES


def impatient_protocol(seconds: float) -> type[asyncio.Protocol]:
    return type("Impatient", (_Impatient,), {"seconds": seconds})


class _Impatient(HttpToolsProtocol):
    seconds: float

    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None
    _header_bytes: int | None = 0
    """None while a body arrives."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._await_request()
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES:
            self._hang_up(ApiError(431, f"The headers are larger than {MAX_HEADER_BYTES} bytes."))

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._reading is not None:
            self._reading.cancel()
            self._reading = None
        super().on_message_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(self.seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing is not None:
            self._writing.cancel()

    def _await_request(self) -> None:
        self._reading = self._reading or self.loop.call_later(self.seconds, self._time_out)

    def _time_out(self) -> None:
        self._reading = None
        if self._is_answering():
            self._await_request()
        else:
            problem = f"The request took more than {self.seconds:g} s to arrive"
            self._hang_up(ApiError.over_limit(408, problem, "client_timeout"))

    def _is_answering(self) -> bool:
        """A whole request, that is. Some clients send a blank line, or the next request, meanwhile."""
        cycle = self.cycle
        return bool(self.pipeline or (cycle and not cycle.more_body and not cycle.response_complete))

    def _hang_up(self, error: ApiError) -> None:
        was_refused = self.cycle and self.cycle.more_body and self.cycle.response_started
        if not (self.transport.is_closing() or self._is_answering() or was_refused):
            body = to_json(error.body())
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
