"""The path of a request that needs a model: validate, choose a lane, render, generate and answer."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from draftlane.cluster.messages import Lane, Reason
from draftlane.cluster.tasks import task_group
from draftlane.frontend.admin.stream_metrics import StreamMetrics
from draftlane.frontend.dispatch import Dispatcher
from draftlane.frontend.dynamo.pipeline import Pipeline
from draftlane.frontend.http.body import parse_without_stalling
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import EVENT_STREAM, Exchange
from draftlane.frontend.http.limiter import Slot
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.registry import LaneRegistry
from draftlane.frontend.request.fetch import fetch_images
from draftlane.frontend.retry import Retries, Retry, no_worker
from draftlane.frontend.vllm.attempt import Attempt
from draftlane.frontend.vllm.chunks import Chunks
from draftlane.frontend.vllm.client import LaneClient
from draftlane.frontend.vllm.loader import ServingLoader
from draftlane.frontend.vllm.routes import ROUTES
from draftlane.frontend.vllm.side_loop import SideLoop
from draftlane.frontend.vllm.validation import Request, validate

LANE_HEADER = "x-draftlane-lane"
ROUTE_HEADER = "x-draftlane-route"


class Inference:
    paths = ROUTES.keys()
    """Its routes, which all take POST."""

    def __init__(
        self,
        registry: LaneRegistry,
        dispatcher: Dispatcher,
        pipeline: Pipeline,
        limits: Limits,
        is_embedded: bool,
    ) -> None:
        self._registry, self._dispatcher, self._pipeline = registry, dispatcher, pipeline
        self._limits = limits
        self._loader = ServingLoader(is_embedded)
        self._side_loop = SideLoop()
        self._metrics = StreamMetrics()

    async def handle(self, exchange: Exchange, slot: Slot) -> None:
        """Charges the request's memory to `slot`. Raises `ApiError`."""
        body = await exchange.body(self._limits.max_body_bytes, slot.charge)
        models = self._registry.models()
        request = await parse_without_stalling(
            lambda body: validate(exchange.path, body, self._limits, models), body
        )
        del body
        self._metrics.on_ignored(exchange.record.key_name, request.ignored)
        await exchange.while_connected(self._answer_with_retries(exchange, slot, request))

    async def _answer_with_retries(self, exchange: Exchange, slot: Slot, request: Request) -> None:
        """Until the first byte, a client need not see a fault."""
        retries, retry, model = Retries(), Retry(), request.features.model
        while True:
            try:
                lane, *others = await self._lanes_to_try(exchange, request, retry)
            except ApiError as error:
                retry = retries.without_lanes(error, self._registry.has_worker(model))
                continue
            try:
                return await self._answer(exchange, slot, request, lane, others)
            except ApiError as error:
                if exchange.started:
                    raise
                retry = retries.after_failure(error, lane, others, self._registry.has_worker(model))

    async def _lanes_to_try(self, exchange: Exchange, request: Request, retry: Retry) -> Sequence[Lane]:
        if retry.lanes:
            await self._dispatcher.record(request.features, retry.lanes[0], Reason.RETRY)
            exchange.set_header(ROUTE_HEADER, f"{Reason.RETRY}; {retry.cause}")
            return retry.lanes
        if retry.pause:
            await asyncio.sleep(retry.pause)
        served = self._registry.lanes_of(request.features.model)
        request.check_size(max(lane.context_length for lane in served), self._limits)
        lanes, why = await self._dispatcher.choose(request.features)
        exchange.set_header(ROUTE_HEADER, why)
        return lanes

    async def _answer(
        self, exchange: Exchange, slot: Slot, request: Request, lane: Lane, others: Sequence[Lane]
    ) -> None:
        """None of the client's headers go along: some would let it pin a rank or jump the queue."""
        exchange.set_header(LANE_HEADER, lane.name)
        exchange.record.on_attempt(lane)
        serving = self._loader.by_lane.get(lane.address)
        if serving is None:
            raise no_worker()
        request.check_max_tokens(lane)
        if lane.images is not None:
            await fetch_images(request.images, lane.images, self._limits, slot.charge)
        has_longer_lane = any(other.context_length > lane.context_length for other in others)
        attempt = Attempt(request, lane, has_longer_lane, exchange.record, self._limits, self._metrics)
        # The client reads the workers' streams in tasks of this group. So their errors end the block, and do
        # not pass through vLLM's code, which would log them and write an event of its own.
        async with task_group() as readers:
            client = LaneClient(attempt, serving, self._pipeline, readers)
            if request.is_much_work:
                turn = exchange.record.key_name, request.size_class
                answer = await self._side_loop.run(partial(serving.answer, client), turn, client.has_prompt)
            else:
                answer = await serving.answer(client)
            if isinstance(answer, bytes):
                await exchange.respond(answer)
            else:
                await _stream(exchange, answer)

    async def reachable_lanes(self) -> set[str]:
        """The addresses of the lanes to which it can send a request now."""
        cards = await self._pipeline.cards()
        self._loader.update(self._registry.known_lanes(), cards)
        reports = self._registry.reports().values()
        self._metrics.keep_workers({report.worker for workers in reports for report in workers})
        return set(self._loader.by_lane)

    async def metrics(self) -> bytes:
        return (await self._pipeline.metrics()).rstrip() + b"\n" + self._metrics.render()


async def _stream(exchange: Exchange, chunks: Chunks) -> None:
    """The status waits for the first chunk, so that a failure before it can still be retried or refused."""
    async with aclosing(chunks):
        async for chunk, is_last in chunks:
            if not exchange.started:
                exchange.set_header("cache-control", "no-cache")
                await exchange.start(200, EVENT_STREAM)
            await exchange.write(chunk, is_last)
