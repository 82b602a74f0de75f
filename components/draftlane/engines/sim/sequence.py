"""One choice of one request in the simulated engine."""

import asyncio
from collections.abc import Iterator

from draftlane.engines.base import EngineOutput, EngineRequest, Logprob
from draftlane.engines.sim.text import TextGenerator
from draftlane.speculation.stats import SpecDecodeStats


class Sequence:
    def __init__(
        self,
        generation: EngineRequest,
        index: int,
        author: TextGenerator,
        luck: Iterator[int],
        max_depth: int,
        outbox: asyncio.Queue[EngineOutput],
    ) -> None:
        """`luck` gives, for each step, how many tokens of an endless draft would be right."""
        self.generation = generation
        self.finished = False
        self.tokens: list[int] = []
        self._index, self._author, self._luck, self._outbox = index, author, luck, outbox
        self._source = author.continue_from(generation.prompt, index)
        self._histogram = [0] * (max_depth + 1)
        self._drafted = 0

    @property
    def length(self) -> int:
        return len(self.generation.prompt) + len(self.tokens)

    def prefill(self) -> None:
        self._emit(1)

    def decode(self, depth: int) -> int:
        """Returns how many draft tokens were accepted."""
        accepted = min(next(self._luck), depth)
        self._histogram[accepted] += 1
        self._drafted += depth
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
        chunk = EngineOutput(self._index, self.tokens[start:], finish_reason=reason)
        if (alternatives := self.generation.sampling.get("logprobs")) is not None:
            chunk.candidates = [self._candidates(token, alternatives) for token in chunk.tokens]
        self._send(chunk)

    def _send(self, chunk: EngineOutput) -> None:
        if chunk.finish_reason is not None:
            self.finished = True
            chunk.tally = SpecDecodeStats.from_histogram(self._histogram, self._drafted)
            chunk.handoff = {"tokens": len(self.generation.prompt)} if self.generation.keep_kv else None
            chunk.transferred_tokens = (self.generation.handoff or {}).get("tokens", 0)
        self._outbox.put_nowait(chunk)

    def _finish_reason(self) -> str | None:
        sampling = self.generation.sampling
        if len(self.tokens) > sampling.get("min_tokens", 0):
            if self.tokens[-1] in sampling.get("stop_token_ids", ()):
                return "stop"
            if stops := sampling.get("stop"):
                before, text = self._author.spell(self.tokens[:-1]), self._author.spell(self.tokens)
                if any(text.count(stop) > before.count(stop) for stop in stops):
                    return "stop"
        return "length" if len(self.tokens) >= sampling["max_tokens"] else None

    def _candidates(self, token: int, count: int) -> list[Logprob]:
        return [
            Logprob(token + rank, self._author.spell([token + rank]), -(1 + token % 7) / 8 - rank, rank + 1)
            for rank in range(max(count, 1))
        ]
