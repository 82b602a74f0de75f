"""Counts the streams under way, and hands to another worker those that this one cannot finish."""

from contextlib import aclosing

from dynamo.llm.exceptions import EngineShutdown

from draftlane.engines.base import EngineDeadError
from draftlane.worker.keep_alive import Stream


class InFlight:
    """Dynamo migrates a stream that ends in `EngineShutdown`."""

    def __init__(self) -> None:
        self.count = 0
        self.is_closed = False

    async def track(self, messages: Stream) -> Stream:
        if self.is_closed:
            raise EngineShutdown("The worker is stopping.")
        self.count += 1
        try:
            async with aclosing(messages):
                async for message in messages:
                    yield message
        except EngineDeadError:
            raise EngineShutdown("The worker's engine has died.") from None
        finally:
            self.count -= 1
