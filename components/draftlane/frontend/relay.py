"""The way of a generation request: admit, choose a lane, forward, relay."""

import asyncio

from pydantic_core import to_json

from draftlane.cluster.messages import Lane, Reason
from draftlane.frontend.admission import Admitted, admit
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.errors import ApiError
from draftlane.frontend.exchange import Exchange
from draftlane.frontend.rewrite import ReportingRewriter, Rewriter
from draftlane.frontend.upstream import Upstream

LANE_HEADER = "x-draftlane-lane"
ROUTE_HEADER = "x-draftlane-route"
EVENT_STREAM = "text/event-stream"


class Relay:
    def __init__(self, dispatcher: Dispatcher, pipeline: Upstream) -> None:
        self._dispatcher, self._pipeline = dispatcher, pipeline

    async def generate(self, exchange: Exchange) -> None:
        request = admit(exchange.path, await exchange.body())
        lanes, why = await self._dispatcher.choose(request.needs)
        exchange.set_header(ROUTE_HEADER, why)
        # Cancelling the relay closes its connection to the pipeline, which stops the worker.
        relay = asyncio.create_task(self._try_in_turn(exchange, request, lanes))
        left = asyncio.create_task(exchange.client_left())
        try:
            await asyncio.wait((relay, left), return_when=asyncio.FIRST_COMPLETED)
            if relay.done():
                relay.result()
        finally:
            relay.cancel()
            left.cancel()

    async def _try_in_turn(self, exchange: Exchange, request: Admitted, lanes: list[Lane]) -> None:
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

    async def _forward(self, exchange: Exchange, request: Admitted, lane: Lane) -> None:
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
                if not response.content_type.startswith(EVENT_STREAM.encode()):
                    await exchange.respond(rewriter.whole(await response.read()))
                    return
                exchange.set_header("cache-control", "no-cache")
                await exchange.start(200, EVENT_STREAM)
                while data := await response.read_some():
                    if events := rewriter.feed(data):
                        await exchange.write(events)
        except OSError as error:
            raise ApiError(
                502, f"The answer broke off inside the frontend ({type(error).__name__})."
            ) from error
        await exchange.write(rewriter.flush(), last=True)
