"""What the frontend is told of one request: its drafts, and how much of its `prediction` came true."""

import asyncio
from collections import defaultdict

from draftlane.cluster.messages import RequestReport
from draftlane.engines.base import EngineOutput, EngineRequest
from draftlane.speculation.prediction import Prediction
from draftlane.speculation.stats import SpecDecodeStats


class Reporter:
    """With `n` above 1 the frontend keeps only the last report, so each sums the choices that have ended."""

    def __init__(self, request: EngineRequest) -> None:
        self._prediction = Prediction(request.prediction)
        before_migration = request.prompt[len(request.prompt) - request.resumed :]
        self._answers: defaultdict[int, list[int]] = defaultdict(before_migration.copy)
        self._stats = SpecDecodeStats()
        self._accepted = self._rejected = 0

    async def on_output(self, output: EngineOutput) -> RequestReport | None:
        """Returns a report at the end of a choice."""
        if self._prediction.tokens:
            self._answers[output.index] += output.tokens
        if output.spec_decode is None:
            return None
        self._stats += output.spec_decode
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
