"""Runs the pipeline's requests on the engine."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dynamo.runtime import Context

from draftlane.cluster.messages import RequestReport
from draftlane.speculation.tally import Tally
from draftlane.worker.engine import Engine, EngineInfo, Refused
from draftlane.worker.protocol import Json, refusal, to_generation, to_pipeline


class Handler:
    def __init__(self, engine: Engine, info: EngineInfo) -> None:
        self._engine = engine
        self._info = info
        self.in_flight = 0

    async def generate(self, request: Json, context: Context) -> AsyncGenerator[dict[str, Any], None]:
        """Dynamo passes `context` by that name."""
        self.in_flight += 1
        abandoned = asyncio.create_task(self._abort_when_abandoned(context))
        generated, tally = 0, Tally()
        try:
            generation = to_generation(request, context.id(), self._info)
            async with aclosing(self._engine.generate(generation)) as chunks:
                async for chunk in chunks:
                    generated += len(chunk.tokens)
                    message = to_pipeline(chunk, generation, generated)
                    if generation.report and chunk.tally is not None:
                        tally += chunk.tally  # With n > 1 the edge keeps the last, so each is a running sum.
                        message["engine_data"] = RequestReport(tally=tally).model_dump(mode="json")
                    yield message
        except Refused as error:
            yield refusal(str(error))
        finally:
            abandoned.cancel()
            self.in_flight -= 1

    async def _abort_when_abandoned(self, context: Context) -> None:
        """A queued request yields nothing, so the loop above would not notice that its client has left."""
        await context.async_killed_or_stopped()
        await self._engine.abort(context.id())
