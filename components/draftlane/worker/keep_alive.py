"""Tells a slow worker from a frozen one.

The pipeline migrates a silent stream. A message without tokens resets its timer, and no client sees it.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

Stream = AsyncGenerator[dict[str, Any], None]

KEEP_ALIVE: dict[str, Any] = {"index": 0, "token_ids": []}
KEEP_ALIVE_SECONDS = 1.0


async def with_keep_alive(messages: Stream, seconds: float = KEEP_ALIVE_SECONDS) -> Stream:
    """Passes on `messages`, with a `KEEP_ALIVE` after each period that had none."""
    loop = asyncio.get_running_loop()
    # One slot, so that a slow reader holds the source back. None is the end.
    outbox: asyncio.Queue[dict[str, Any] | Exception | None] = asyncio.Queue(1)
    is_quiet = True
    timer: asyncio.TimerHandle

    async def pump() -> None:
        nonlocal is_quiet
        try:
            async with aclosing(messages):
                async for message in messages:
                    is_quiet = False
                    await outbox.put(message)
        except Exception as error:
            await outbox.put(error)
        else:
            await outbox.put(None)

    def tick() -> None:
        nonlocal is_quiet, timer
        if is_quiet and outbox.empty():
            outbox.put_nowait(KEEP_ALIVE)
        is_quiet, timer = True, loop.call_later(seconds, tick)

    pumping, timer = asyncio.create_task(pump()), loop.call_later(seconds, tick)
    try:
        while (item := await outbox.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        timer.cancel()
        pumping.cancel()
