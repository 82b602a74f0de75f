"""Runs the pipeline's requests on the engine."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from dynamo.llm.exceptions import EngineShutdown
from dynamo.runtime import Context

from draftlane.cluster.messages import Json, RequestReport
from draftlane.engines.base import (
    Engine,
    EngineDeadError,
    EngineInfo,
    EngineOutput,
    EngineRequest,
    InvalidRequest,
)
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.worker.dynamo import protocol
from draftlane.worker.keep_alive import Stream, with_pulse
from draftlane.worker.kv_handoff import Tickets
from draftlane.worker.latency_meter import LatencyMeter


class Handler:
    """Dynamo passes `context` by that name, and moves a stream that ends in `EngineShutdown`."""

    def __init__(self, engine: Engine, info: EngineInfo) -> None:
        self._engine = engine
        self._info = info
        self._decoding = 0
        self.in_flight = 0
        self.is_closed = False
        self.meter = LatencyMeter()
        self.tickets = Tickets()

    def generate(self, request: Json, context: Context) -> Stream:
        return self._counted(with_pulse(self._generate(request, context)))

    def prefill(self, request: Json, context: Context) -> Stream:
        """Computes the prompt's KV and keeps it. The answer tells the decode worker how to fetch it."""
        return self._counted(self.tickets.issue(with_pulse(self._prefill(request, context))))

    async def _counted(self, messages: Stream) -> Stream:
        if self.is_closed:
            raise EngineShutdown("The worker is stopping.")
        self.in_flight += 1
        try:
            async with aclosing(messages):
                async for message in messages:
                    yield message
        except EngineDeadError:
            raise EngineShutdown("The worker's engine has died.") from None
        finally:
            self.in_flight -= 1

    async def _generate(self, request: Json, context: Context) -> Stream:
        generated, tally = 0, SpecDecodeStats()
        request = await self.tickets.redeem(request)
        try:
            generation = protocol.to_generation(request, context.id(), self._info)
            if protocol.has_ended(generation, self._engine.decode):
                await self._decline(request, context)
                return
            async with aclosing(self._run(generation, context)) as chunks:
                async for chunk in chunks:
                    generated += len(chunk.tokens)
                    message = protocol.to_pipeline(chunk, generation, generated)
                    if generation.report and chunk.tally is not None:
                        tally += chunk.tally  # With n > 1 the edge keeps the last, so each is a running sum.
                        report = RequestReport(
                            spec_decode=tally, transferred_prompt_tokens=chunk.transferred_tokens
                        )
                        message["engine_data"] = report.model_dump(mode="json", by_alias=True)
                    yield message
        except InvalidRequest as error:
            await self._decline(request, context)
            yield protocol.refusal(str(error))

    async def _decline(self, request: Json, context: Context) -> None:
        if (handoff := protocol.handoff_in(request)) is not None:
            await self._engine.decline(context.id(), handoff)

    async def _prefill(self, request: Json, context: Context) -> Stream:
        arrived, handoff = time.perf_counter(), None
        try:
            if (generation := protocol.to_prefill(request, context.id(), self._info)) is not None:
                async for chunk in self._run(generation, context):
                    handoff = chunk.handoff
        except InvalidRequest as error:
            yield protocol.refusal(str(error))
        else:
            yield protocol.handoff_message(handoff, time.perf_counter() - arrived)

    async def _run(self, generation: EngineRequest, context: Context) -> AsyncGenerator[EngineOutput, None]:
        """The engine's chunks, timed for the router, until they end or the client leaves."""
        has_begun, last = asyncio.Event(), 0.0
        tokens = steps = 0
        abandoned = asyncio.create_task(self._abort_when_abandoned(generation, context, has_begun))
        try:
            async with aclosing(self._engine.generate(generation)) as chunks:
                async for chunk in chunks:
                    now = time.perf_counter()
                    if not has_begun.is_set():
                        has_begun.set()
                        self._decoding += 1
                        last = now
                    elif chunk.index == 0 and chunk.tokens:
                        self.meter.step(self._decoding, now - last)
                        last, tokens, steps = now, tokens + len(chunk.tokens), steps + 1
                    if chunk.index == 0 and chunk.finish_reason and steps and generation.drafts:
                        prefill_seconds = generation.remote_prefill_seconds + chunk.prefill_seconds
                        self.meter.finish(generation.kind, tokens, steps, prefill_seconds)
                    yield chunk
        finally:
            abandoned.cancel()
            self._decoding -= has_begun.is_set()

    async def _abort_when_abandoned(
        self, generation: EngineRequest, context: Context, has_begun: asyncio.Event
    ) -> None:
        """A queued request yields nothing, so the loop above would not notice that its client has left."""
        await context.async_killed_or_stopped()
        if generation.handoff is not None:
            await has_begun.wait()  # Fetching the KV is what frees it on the prefill worker.
        await self._engine.abort(generation.id)
