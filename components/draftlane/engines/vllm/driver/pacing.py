"""Spaces out each stream's outputs when there are many streams. vLLM merges those that wait to be read.

One event loop carries about 3,000 messages a second from an engine to its clients, and a GPU makes more.
A loop that is always busy also makes every new request wait at each of its many turns.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

MESSAGES_PER_SECOND = 1500
LEAST_STREAMS = 16
LONGEST_PAUSE = 0.1


def pause_seconds(streams: int) -> float:
    return min(streams / MESSAGES_PER_SECOND, LONGEST_PAUSE) if streams >= LEAST_STREAMS else 0.0


class Pacer:
    def __init__(self, engine_steps: Callable[[], int]) -> None:
        self._engine_steps = engine_steps
        self._streams = 0
        """Those that have begun. A queued request sends nothing."""

    async def pace(self, results: AsyncIterator[Any]) -> AsyncGenerator[tuple[Any, int], None]:
        """Each `RequestOutput`, and the number of steps that it holds. The first is never held back."""
        last_step = None
        try:
            async for result in results:
                step = self._engine_steps()
                if last_step is None:
                    self._streams, last_step = self._streams + 1, step
                steps, last_step = max(step - last_step, 1), step
                yield result, steps
                if not result.finished and (seconds := pause_seconds(self._streams)):
                    await asyncio.sleep(seconds)
        finally:
            self._streams -= last_step is not None
