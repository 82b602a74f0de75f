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
        self._is_due: dict[str, asyncio.Event] = {}
        """By request, of the streams that have begun. A queued request sends nothing."""

    def on_finished(self, request_id: str) -> None:
        """The last output is not held back."""
        if request_id in self._is_due:
            self._is_due[request_id].set()

    async def pace(
        self, request_id: str, results: AsyncIterator[Any]
    ) -> AsyncGenerator[tuple[Any, int], None]:
        """Each `RequestOutput`, and the number of steps that it holds. The first is never held back."""
        is_due, last_step = asyncio.Event(), None
        try:
            async for result in results:
                step = self._engine_steps()
                if last_step is None:
                    self._is_due[request_id], last_step = is_due, step
                steps, last_step = max(step - last_step, 1), step
                yield result, steps
                if not result.finished and (seconds := pause_seconds(len(self._is_due))):
                    timer = asyncio.get_running_loop().call_later(seconds, is_due.set)
                    await is_due.wait()
                    timer.cancel()
                    is_due.clear()
        finally:
            self._is_due.pop(request_id, None)
