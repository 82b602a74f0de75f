"""Runs the pipeline's requests on the engine."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import replace
from typing import Protocol

from draftlane.cluster.messages import Json
from draftlane.cluster.request_stats import RequestStats
from draftlane.engines.base import (
    CannotResume,
    Engine,
    EngineDeadError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    ImagePrompt,
    InvalidRequest,
)
from draftlane.worker.dynamo import protocol
from draftlane.worker.dynamo.in_flight import InFlight
from draftlane.worker.keep_alive import Stream, with_keep_alive
from draftlane.worker.kv_handoff import HandoffIssuer, HandoffRedeemer
from draftlane.worker.latency_meter import LatencyMeter
from draftlane.worker.reporter import Reporter
from draftlane.worker.request_meter import RequestMeter
from draftlane.worker.work_meter import WorkMeter

log = logging.getLogger("draftlane.access")


class Context(Protocol):
    """Dynamo's handle on a request. It is passed by keyword, as `context`."""

    def id(self) -> str: ...

    def async_killed_or_stopped(self) -> Awaitable[object]: ...


class Handler:
    """A `payload` is a request in Dynamo's wire format."""

    def __init__(self, engine: Engine, info: EngineInfo) -> None:
        self._engine = engine
        self._info = info
        self._decoding = 0
        self._has_crashed = False
        self.worker_id = ""
        self.in_flight = InFlight()
        self.meter = LatencyMeter()
        self.work_meter = WorkMeter()
        self.request_stats = RequestStats()

    def generate(self, redeemer: HandoffRedeemer | None, payload: Json, context: Context) -> Stream:
        return self.in_flight.track(with_keep_alive(self._generate(redeemer, payload, context)))

    def prefill(self, issuer: HandoffIssuer, payload: Json, context: Context) -> Stream:
        """Computes the prompt's KV and keeps it. The answer tells the decode worker how to fetch it."""
        return self.in_flight.track(issuer.defer(with_keep_alive(self._prefill(payload, context))))

    async def _generate(self, redeemer: HandoffRedeemer | None, payload: Json, context: Context) -> Stream:
        generated, had_crashed = 0, self._has_crashed
        if redeemer is not None:
            payload = await redeemer.redeem(payload)
            if not protocol.can_use_handoff(payload, self._info.kv):
                await self._decline_handoff(payload, context)
                payload = {**payload, "prefill_result": None}
        try:
            images = await self._read_images(payload)
            if images is not None and protocol.is_count_only(payload):
                yield protocol.count_message(images)
                return
            request = protocol.to_engine_request(payload, context.id(), self._info, images)
            if protocol.has_ended(request):
                await self._decline_handoff(payload, context)
                return
            request = await self._with_prediction(request, payload)
            reporter = Reporter(request, self.worker_id)
            async with aclosing(self._run(request, context)) as outputs:
                async for output in outputs:
                    generated += len(output.tokens)
                    if output.prompt_logprobs is None:
                        message = protocol.to_pipeline(output, request, generated)
                    else:  # There can be a hundred thousand.
                        message = await asyncio.to_thread(protocol.to_pipeline, output, request, generated)
                    if engine_data := await reporter.engine_data(output):
                        message["engine_data"] = message.get("engine_data", {}) | engine_data
                    yield message
        except InvalidRequest as error:
            await self._decline_handoff(payload, context)
            yield protocol.refusal(str(error))
        except CannotResume as options:
            log.warning("Stream %s ends, because it cannot go on exactly with its %s", context.id(), options)
            await self._decline_handoff(payload, context)
            yield protocol.broken_off_message()
        except EngineDeadError:
            self._has_crashed = True
            if not had_crashed:
                yield protocol.crash_message(self.worker_id)
            raise

    async def _read_images(self, payload: Json) -> ImagePrompt | None:
        prompt, urls = protocol.images_in(payload, self._info)
        return await self._engine.read_images(prompt, urls) if urls else None

    async def _with_prediction(self, request: EngineRequest, payload: Json) -> EngineRequest:
        if not self._info.uses_prediction or not request.drafts:
            return request
        text = protocol.prediction_in(payload)
        if not text:
            return request
        tokens = await asyncio.to_thread(self._engine.encode, text, add_special_tokens=False)
        return replace(request, prediction=tokens)

    async def _decline_handoff(self, payload: Json, context: Context) -> None:
        handoff = protocol.handoff_in(payload)
        if handoff is not None:
            await self._engine.decline(context.id(), handoff)

    async def _prefill(self, payload: Json, context: Context) -> Stream:
        arrived, handoff = time.perf_counter(), None
        try:
            if not protocol.is_left_to_decode(payload, self._info):
                images = await self._read_images(payload)
                request = protocol.to_prefill(payload, context.id(), self._info, images)
                async for output in self._run(request, context):
                    handoff = output.handoff
        except InvalidRequest as error:
            yield protocol.refusal(str(error))
        else:
            yield protocol.handoff_message(handoff, time.perf_counter() - arrived, self._info.kv)

    async def _run(self, request: EngineRequest, context: Context) -> AsyncGenerator[EngineOutput, None]:
        """The engine's outputs, timed for the router, until they end or the client leaves."""
        if request.log_id:
            log.info("Worker %s takes request %s (engine id %s)", self.worker_id, request.log_id, request.id)
        has_begun, last = asyncio.Event(), 0.0
        tokens = steps = 0
        request_meter = RequestMeter(self.request_stats, request, time.perf_counter())
        self.work_meter.begin(request, time.perf_counter())
        abandoned = asyncio.create_task(self._abort_when_abandoned(request, context, has_begun))
        try:
            async with aclosing(self._engine.generate(request)) as outputs:
                async for output in outputs:
                    now = time.perf_counter()
                    request_meter.on_output(output, now)
                    if not has_begun.is_set():
                        has_begun.set()
                        self._decoding += 1
                        last = now
                    elif output.index == 0 and output.tokens:
                        self.meter.step(self._decoding, (now - last) / output.steps)
                        last, tokens, steps = now, tokens + len(output.tokens), steps + output.steps
                    if output.index == 0 and output.finish_reason and steps and request.drafts:
                        prefill_seconds = request.remote_prefill_seconds + output.prefill_seconds
                        self.meter.finish(request.kind, tokens, steps, prefill_seconds)
                    self.work_meter.on_output(request, output, self._decoding, now)
                    yield output
        finally:
            self.work_meter.end(request)
            request_meter.close()
            abandoned.cancel()
            if has_begun.is_set():
                self._decoding -= 1

    async def _abort_when_abandoned(
        self, request: EngineRequest, context: Context, has_begun: asyncio.Event
    ) -> None:
        """A queued request yields nothing, so the loop above would not notice that its client has left."""
        await context.async_killed_or_stopped()
        if request.handoff is not None:
            await has_begun.wait()  # Fetching the KV is what frees it on the prefill worker.
        await self._engine.abort(request.id)
