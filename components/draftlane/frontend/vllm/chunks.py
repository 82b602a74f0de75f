"""Makes the chunks of an HTTP stream from vLLM's events."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from vllm.entrypoints.serve.utils.sse_keep_alive import SSE_KEEP_ALIVE_COMMENT

from draftlane.frontend.vllm import answers, errors
from draftlane.frontend.vllm.client import LaneClient
from draftlane.frontend.vllm.text_chunks import TextChunks

Chunks = AsyncGenerator[tuple[bytes, bool], None]
"""Each, and whether it is the last."""


async def chunks(events: AsyncGenerator[Any, None], client: LaneClient, text: TextChunks | None) -> Chunks:
    """Events before the first token wait for it. Those after the last are held to add the report."""
    held: list[str] = []
    with errors.restated():
        async with aclosing(events):
            async for event in events:
                held.append(answers.event(event, client.attempt))
                if client.has_ended or not (client.has_output or event is SSE_KEEP_ALIVE_COMMENT):
                    continue
                yield "".join(held).encode(), False
                held.clear()
                if text and text.learn(event):
                    while (more := await client.outputs[0].next_text()) is not None:
                        yield text.chunk(more), False
    yield answers.last_events(held, client.attempt).encode(), True
