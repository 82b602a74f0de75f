"""The way of a generation request: admit, choose a lane, forward, relay."""

import asyncio

from pydantic_core import to_json

from draftlane.cluster.messages import Lane, Reason
from draftlane.frontend.api.dynamo.rewrite import ERROR_EVENT, ReportingRewriter, Rewriter, is_closed
from draftlane.frontend.api.dynamo.upstream import Connection, Upstream
from draftlane.frontend.api.dynamo.validation import ValidatedRequest, admit
from draftlane.frontend.directory import Directory
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.http.limiter import ConcurrencyLimiter
from draftlane.frontend.http.limits import Limits

LANE_HEADER = "x-draftlane-lane"
ROUTE_HEADER = "x-draftlane-route"
EVENT_STREAM = "text/event-stream"
RETRY_PAUSES = (0.25, 0.75, 1.5, 2.5)
"""In seconds. Together they outlast the eviction of a dead worker."""

_LOST = "The worker was lost, and the answer could not move to another. Send the request again."


class Relay:
    def __init__(
        self, directory: Directory, dispatcher: Dispatcher, pipeline: Upstream, limits: Limits
    ) -> None:
        self._directory, self._dispatcher, self._pipeline = directory, dispatcher, pipeline
        self._limits = limits
        self.gate = ConcurrencyLimiter(limits)

    async def generate(self, exchange: Exchange) -> None:
        with self.gate.place() as place:
            limits = self._limits
            request = admit(exchange.path, await exchange.body(limits.max_body_bytes, place.hold), limits)
            # Cancelling the relay closes its connection to the pipeline, which stops the worker.
            relay = asyncio.create_task(self._persist(exchange, request))
            left = asyncio.create_task(exchange.client_left())
            try:
                await asyncio.wait((relay, left), return_when=asyncio.FIRST_COMPLETED)
                if relay.done():
                    relay.result()
            finally:
                relay.cancel()
                left.cancel()

    async def _persist(self, exchange: Exchange, request: ValidatedRequest) -> None:
        """Until the first byte, a fault in the fleet need not be the client's concern."""
        for pause in RETRY_PAUSES:
            try:
                return await self._route(exchange, request)
            except ApiError as error:
                is_futile = error.status == 503 and not self._directory.is_returning(request.needs.model)
                if exchange.started or error.status < 500 or is_futile:
                    raise
            await asyncio.sleep(pause)
        return await self._route(exchange, request)

    async def _route(self, exchange: Exchange, request: ValidatedRequest) -> None:
        self._check_size(request)
        lanes, why = await self._dispatcher.choose(request.needs)
        exchange.set_header(ROUTE_HEADER, why)
        while True:
            lane, *lanes = lanes
            try:
                return await self._forward(exchange, request, lane)
            except ApiError as error:
                too_long = error.code == "context_length_exceeded"
                if too_long:
                    lanes = [other for other in lanes if other.context_length > lane.context_length]
                if exchange.started or not lanes or not (too_long or error.status >= 500):
                    raise
                await self._dispatcher.record(request.needs, lanes[0], Reason.RETRY)
                cause = "the request is too long for" if too_long else "no answer from"
                exchange.set_header(ROUTE_HEADER, f"{Reason.RETRY}; {cause} {lane.name}")

    def _check_size(self, request: ValidatedRequest) -> None:
        """Tokenising takes a hundred times a prompt's size in memory, only for the worker to refuse it."""
        context = max(lane.context_length for lane in self._directory.lanes_of(request.needs.model))
        if request.prompt_bytes > (limit := self._limits.prompt_bytes(context)):
            problem = (
                f"The prompt has {request.prompt_bytes} bytes. A context of {context} tokens allows {limit}"
            )
            error = ApiError.over_limit(400, problem, "max_prompt_bytes")
            error.code = "context_length_exceeded"
            raise error

    async def _forward(self, exchange: Exchange, request: ValidatedRequest, lane: Lane) -> None:
        """None of the client's headers go along: some would let it pin a worker or jump the queue."""
        exchange.set_header(LANE_HEADER, lane.name)
        rewriter = ReportingRewriter(lane) if request.report else Rewriter(lane)
        body = to_json(request.payload | {"model": lane.address})
        try:
            async with self._pipeline.request("POST", exchange.path, body) as response:
                if response.status != 200:
                    error = await response.read()
                    raise ApiError.from_pipeline(
                        response.status, error.replace(lane.address.encode(), lane.model.encode())
                    )
                if response.content_type.startswith(EVENT_STREAM.encode()):
                    await _stream(response, rewriter, exchange)
                else:
                    await exchange.respond(rewriter.whole(await response.read()))
        except OSError as error:
            raise ApiError(
                502, f"The answer broke off inside the frontend ({type(error).__name__})."
            ) from error


async def _stream(response: Connection, rewriter: Rewriter, exchange: Exchange) -> None:
    """The status goes out with the first event, so that a failure before it can still be retried."""
    last = b""
    while data := await response.read_some():
        if events := rewriter.feed(data):
            if not last:
                if events.startswith(ERROR_EVENT):
                    raise ApiError(502, _LOST)
                exchange.set_header("cache-control", "no-cache")
                await exchange.start(200, EVENT_STREAM)
            await exchange.write(last := events)
    if not is_closed(last):
        raise ApiError(502, _LOST)
    await exchange.write(rewriter.flush(), last=True)
