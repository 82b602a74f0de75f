"""What the frontend is told of one request: where it ran, its drafts, and how its `prediction` fared."""

import asyncio
import time
from collections import defaultdict
from typing import Any

from draftlane.cluster.messages import RequestReport, WorkerTrace
from draftlane.engines.base import EngineOutput, EngineRequest
from draftlane.speculation.prediction import Prediction
from draftlane.speculation.stats import SpecDecodeStats


class Reporter:
    """With `n` above 1 the frontend keeps only the last report, so each sums the choices that have ended."""

    def __init__(self, request: EngineRequest, worker: str) -> None:
        self._request, self._worker = request, worker
        self._prediction = Prediction(request.prediction)
        self._answers: defaultdict[int, list[int]] = defaultdict(request.answer_so_far.copy)
        self._stats = SpecDecodeStats()
        self._accepted = self._rejected = 0
        self._generated = request.resumed
        self._first_output_at: float | None = None

    async def engine_data(self, output: EngineOutput) -> dict[str, Any]:
        """For the chunk that carries `output`. It is empty but for the first, and the last of each choice."""
        is_first = self._first_output_at is None
        if is_first:
            self._first_output_at = time.monotonic()
        self._generated += len(output.tokens)
        if self._prediction.tokens:
            self._answers[output.index] += output.tokens
        data: dict[str, Any] = {}
        if output.spec_decode is not None:
            self._stats += output.spec_decode
            if self._request.report or self._prediction.tokens:
                report = await self._report(output)
                data = report.model_dump(mode="json")
        if self._request.log_id and (is_first or output.finish_reason):
            data |= self._trace(output).to_engine_data()
        return data

    async def _report(self, output: EngineOutput) -> RequestReport:
        if self._prediction.tokens:
            accepted = await asyncio.to_thread(self._prediction.accepted, self._answers.pop(output.index))
            self._accepted += accepted
            self._rejected += len(self._prediction.tokens) - accepted
        return RequestReport(
            spec_decode=self._stats,
            transferred_prompt_tokens=output.transferred_tokens,
            accepted_prediction_tokens=self._accepted,
            rejected_prediction_tokens=self._rejected,
        )

    def _trace(self, output: EngineOutput) -> WorkerTrace:
        assert self._first_output_at is not None
        prompt_tokens = len(self._request.prompt) - self._request.resumed
        return WorkerTrace(
            worker=self._worker,
            stream=self._request.id,
            prompt_tokens=prompt_tokens,
            cached_prompt_tokens=min(output.cached_prompt_tokens, prompt_tokens),
            generated_tokens=self._generated,
            resumed_tokens=self._request.resumed,
            steps=self._stats.steps,
            accepted=self._stats.accepted,
            queue_seconds=output.queue_seconds,
            decode_seconds=time.monotonic() - self._first_output_at,
        )
