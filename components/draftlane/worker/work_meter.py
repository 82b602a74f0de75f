"""Counts an engine's work and the time that it took, for the planner. Pure: the caller has the clock."""

from collections import Counter
from dataclasses import dataclass, field

from draftlane.cluster.sizing import RequestSize, Work
from draftlane.engines.base import EngineOutput, EngineRequest

SAMPLE_SIZE = 16


@dataclass(slots=True)
class _Progress:
    prompt_tokens: int | None = None
    steps: Counter[int] = field(default_factory=Counter)
    tokens: Counter[int] = field(default_factory=Counter)
    """Both by choice."""


class WorkMeter:
    """Time is counted as outputs come, so that a step's time and its work fall in the same report."""

    def __init__(self) -> None:
        self._work = Work()
        self._requests: dict[int, _Progress] = {}
        self._counted_until = 0.0

    def begin(self, request: EngineRequest, now: float) -> None:
        if not self._requests:
            self._counted_until = now
        self._requests[id(request)] = _Progress()
        self._work.arrivals += request.sampling.get("n", 1)

    def on_output(self, request: EngineRequest, output: EngineOutput, batch_size: int, now: float) -> None:
        work, progress, choice = self._work, self._requests[id(request)], output.index
        work.seconds += now - self._counted_until
        self._counted_until = now
        work.request_steps += output.steps
        if choice == 0:
            work.steps += output.steps / batch_size
        if progress.prompt_tokens is None:
            # After a hand-off, vLLM counts as cached what the prefill worker had cached.
            progress.prompt_tokens = len(request.prompt) - output.cached_prompt_tokens
            work.prompt_tokens += progress.prompt_tokens
        progress.steps[choice] += output.steps
        progress.tokens[choice] += len(output.tokens)
        if output.finish_reason and output.tokens and len(work.ended) < SAMPLE_SIZE:
            prompt_tokens = progress.prompt_tokens if choice == 0 else 0
            steps = output.spec_decode.steps if output.spec_decode else progress.steps[choice] - 1
            work.ended.append(RequestSize(prompt_tokens, steps, progress.tokens[choice] - 1))

    def end(self, request: EngineRequest) -> None:
        del self._requests[id(request)]

    def take(self) -> Work:
        work, self._work = self._work, Work()
        return work
