"""The path of a request: validate, choose a lane, wait for room, render, generate and answer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial

from draftlane.cluster.messages import Lane, Reason
from draftlane.cluster.recording import Choice
from draftlane.cluster.tasks import task_group
from draftlane.frontend.admin.stream_metrics import StreamMetrics
from draftlane.frontend.dispatch import Dispatcher, Route
from draftlane.frontend.dynamo.pipeline import Pipeline
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.body import parse_without_stalling
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.exchange import EVENT_STREAM, Exchange
from draftlane.frontend.http.limiter import Slot
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.recorder import Recorder
from draftlane.frontend.registry import LaneRegistry
from draftlane.frontend.request.fetch import fetch_images
from draftlane.frontend.retry import Retries, Retry, no_worker
from draftlane.frontend.teams.admission import Admission, Turn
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
        admission: Admission,
        loader: ServingLoader,
        pipeline: Pipeline,
        limits: Limits,
        access: Access,
        recorder: Recorder | None,
    ) -> None:
        self._registry, self._dispatcher, self._admission = registry, dispatcher, admission
        self._loader, self._pipeline, self._limits, self._access = loader, pipeline, limits, access
        self.recorder = recorder
        self._side_loop = SideLoop()
        self._metrics = StreamMetrics()

    async def handle(self, exchange: Exchange, slot: Slot) -> None:
        """Charges the request's memory to `slot`. Raises `ApiError`."""
        body = await exchange.body(self._limits.max_body_bytes, slot.charge)
        caller = exchange.record.caller
        models = self._registry.models(caller.team)
        request = await parse_without_stalling(
            lambda body: validate(exchange.path, body, self._limits, models, caller), body
        )
        self._metrics.on_ignored(exchange.record.key_name, request.ignored)
        choices = await exchange.while_connected(self._answer_with_retries(exchange, slot, request))
        if choices and self.recorder and self.recorder.wants(request.tenant, request.features.conversation):
            self.recorder.add(exchange, request.tenant, body, choices)

    async def _answer_with_retries(self, exchange: Exchange, slot: Slot, request: Request) -> list[Choice]:
        """Until the first byte, a client need not see a fault."""
        retries, retry, model = Retries(), Retry(), request.features.model
        while True:
            try:
                route = await self._route(request, retry)
            except ApiError as error:
                retry = retries.without_lanes(error, self._registry.has_worker(model))
                continue
            if images := route.lanes[0].images:
                await fetch_images(request.images, images, self._limits, slot.charge)
            async with self._wait_for_room(exchange, request, route) as (lane, turn):
                others = [other for other in route.lanes if other is not lane]
                has_longer_lane = any(other.context_length > lane.context_length for other in others)
                attempt = Attempt(
                    request=request,
                    lane=lane,
                    has_longer_lane=has_longer_lane,
                    memory_tenant=request.tenant.memory(self._access.sharing, self._access.exposed),
                    record=exchange.record,
                    limits=self._limits,
                    metrics=self._metrics,
                    slot=slot,
                    turn=turn,
                )
                try:
                    return await self._answer(exchange, attempt)
                except ApiError as error:
                    if exchange.started:
                        raise
                    retry = retries.after_failure(error, lane, others, self._registry.has_worker(model))

    async def _route(self, request: Request, retry: Retry) -> Route:
        if retry.lanes:
            return Route(retry.lanes, Reason.RETRY, f"{Reason.RETRY}; {retry.cause}")
        if retry.pause:
            await asyncio.sleep(retry.pause)
        served = self._registry.lanes_of(request.features.model, request.tenant.caller.team)
        request.check_size(max(lane.context_length for lane in served), self._limits)
        return await self._dispatcher.choose(request.features, served)

    @asynccontextmanager
    async def _wait_for_room(
        self, exchange: Exchange, request: Request, route: Route
    ) -> AsyncIterator[tuple[Lane, Turn | None]]:
        """Counting tokens needs no room in an engine."""
        record, lane, turn = exchange.record, route.lanes[0], None
        async with AsyncExitStack() as stack:
            if request.route.generates:
                lanes, before = {each.address: each for each in route.acceptable}, record.age_seconds
                ticket = request.ticket(tuple(lanes), record.arrived)
                record.on_queued()
                turn = await stack.enter_async_context(self._admission.turn(ticket))
                record.waited_seconds += record.age_seconds - before
                lane = lanes[turn.lane]
            if lane is not route.lanes[0]:
                route = Route([lane], Reason.ROOM, f"{Reason.ROOM}; {route.lanes[0].name} is full")
            exchange.set_header(LANE_HEADER, lane.name)
            exchange.set_header(ROUTE_HEADER, route.header)
            record.on_attempt(lane, request.features.model)
            await self._dispatcher.record(request.features, lane, route)
            yield lane, turn

    async def _answer(self, exchange: Exchange, attempt: Attempt) -> list[Choice]:
        """None of the client's headers go along: some would let it pin a rank or jump the queue."""
        request, lane = attempt.request, attempt.lane
        serving = self._loader.by_lane.get(lane.address)
        if serving is None:
            raise no_worker()
        request.check_max_tokens(lane)
        # The client reads the workers' streams in tasks of this group. So their errors end the block, and do
        # not pass through vLLM's code, which would log them and write an event of its own.
        async with task_group() as readers:
            client = LaneClient(attempt, serving, self._pipeline, readers)
            if request.is_much_work:
                alike = exchange.record.key_name, request.size_class
                answer = await self._side_loop.run(partial(serving.answer, client), alike, client.has_prompt)
            else:
                answer = await serving.answer(client)
            if isinstance(answer, bytes):
                await exchange.respond(answer)
            else:
                await _stream(exchange, answer)
            client.close()
        return [choice for outputs in client.outputs for choice in outputs.as_written()]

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
