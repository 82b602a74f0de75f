"""A second event loop, in a thread, for requests on which vLLM's serving code computes for long.

That code walks a conversation, or an answer's logprobs, without an `await`. On the main loop every stream
would wait for it, while a thread has to share the interpreter.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakValueDictionary

RENDERING_AT_ONCE = 2
"""Of the requests of one kind. One is converted while the other is tokenized."""

Result = TypeVar("Result")


def run_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, Result]) -> Awaitable[Result]:
    """The work is cancelled with the caller."""
    if loop is asyncio.get_running_loop():
        return work
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class SideLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._semaphores: WeakValueDictionary[Hashable, asyncio.Semaphore] = WeakValueDictionary()
        Thread(target=self._loop.run_forever, name="side-loop", daemon=True).start()

    async def run(
        self, work: Callable[[], Coroutine[Any, Any, Result]], kind: Hashable, rendered: asyncio.Future[None]
    ) -> Result:
        """Requests with the same `kind` wait for each other until `rendered`, and so let the others pass."""
        semaphore = self._semaphores.setdefault(kind, asyncio.Semaphore(RENDERING_AT_ONCE))
        async with semaphore:
            answer = asyncio.ensure_future(run_on(self._loop, work()))
            try:
                await asyncio.wait((answer, rendered), return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                answer.cancel()
                raise
        return await answer
