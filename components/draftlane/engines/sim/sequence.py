"""One choice of one request in the simulated engine."""

import asyncio
import time
from collections.abc import Iterator

from draftlane.engines.base import EngineOutput, EngineRequest, Logprob
from draftlane.engines.sim.counter import DraftCounter
from draftlane.engines.sim.text import TextGenerator


class Sequence:
    def __init__(
        self,
        request: EngineRequest,
        index: int,
        text: TextGenerator,
        source: Iterator[int],
        run_lengths: Iterator[int],
        counter: DraftCounter,
        outbox: asyncio.Queue[EngineOutput],
    ) -> None:
        """`run_lengths` gives, for each step, how many tokens of an endless draft would be right."""
        self.request = request
        self.finished = False
        self.tokens: list[int] = []
        self._index = index
        self._text = text
        self._run_lengths = run_lengths
        self._counter = counter
        self._outbox = outbox
        self._source = source
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def schedule(self) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = time.monotonic() - self._arrived

    def prefill(self) -> None:
        self._emit(1)

    def decode(self, depth: int) -> int:
        """Returns how many draft tokens were accepted."""
        accepted = min(next(self._run_lengths), depth)
        self._counter.record(depth, accepted)
        self._emit(1 + accepted)
        return accepted

    def cancel(self) -> None:
        if not self.finished:
            self._send(EngineOutput(self._index, [], finish_reason="cancelled"))

    def _emit(self, count: int) -> None:
        start, reason = len(self.tokens), None
        while reason is None and len(self.tokens) < start + count:
            self.tokens.append(next(self._source))
            reason = self._finish_reason()
        output = EngineOutput(self._index, self.tokens[start:], finish_reason=reason)
        alternatives = self.request.sampling.get("logprobs")
        if alternatives is not None:
            output.logprobs = [self._logprobs(token, alternatives) for token in output.tokens]
        alternatives = self.request.sampling.get("prompt_logprobs")
        if alternatives is not None and not start:
            by_token = {token: self._logprobs(token, alternatives) for token in set(self.request.prompt)}
            output.prompt_logprobs = [by_token[token] for token in self.request.prompt[1:]]
        self._send(output)

    def _send(self, output: EngineOutput) -> None:
        output.queue_seconds = self._queue_seconds
        if output.finish_reason is not None:
            self.finished = True
            output.spec_decode = self._counter.stats()
            output.handoff = {"tokens": len(self.request.prompt)} if self.request.keep_kv else None
            output.transferred_tokens = (self.request.handoff or {}).get("tokens", 0)
        self._outbox.put_nowait(output)

    def _finish_reason(self) -> str | None:
        sampling = self.request.sampling
        written = self.request.resumed + len(self.tokens)
        if written > sampling.get("min_tokens", 0):
            if self.tokens[-1] in sampling.get("stop_token_ids", ()):
                return "stop"
            if stops := sampling.get("stop"):
                before, text = self._text.decode(self.tokens[:-1]), self._text.decode(self.tokens)
                if any(text.count(stop) > before.count(stop) for stop in stops):
                    return "stop"
        return "length" if written >= sampling["max_tokens"] else None

    def _logprobs(self, token: int, count: int) -> list[Logprob]:
        return [
            Logprob(token + rank, self._text.decode([token + rank]), -(1 + token % 7) / 8 - rank, rank + 1)
            for rank in range(max(count, 1))
        ]
