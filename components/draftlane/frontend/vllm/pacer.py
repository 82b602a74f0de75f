"""Spreads the prompts of one request over time. vLLM starts them all in the same turn of the event loop."""

import asyncio

BURST_TOKENS = 2**16
PAUSE_SECONDS = 0.02


class PromptPacer:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._tokens_in_burst = 0

    async def wait(self, tokens: int) -> None:
        """Returns at once, unless the request's other prompts have just made a burst."""
        async with self._turn:
            if self._tokens_in_burst >= BURST_TOKENS:
                await asyncio.sleep(PAUSE_SECONDS)
                self._tokens_in_burst = 0
            self._tokens_in_burst += tokens
