"""One try at answering a request, on one lane."""

from dataclasses import dataclass

from draftlane.cluster.messages import CRASHED, PROMPT_TOKENS, Json, Lane, RequestReport
from draftlane.frontend.admin.stream_metrics import StreamMetrics
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.record import RequestRecord
from draftlane.frontend.retry import MAX_CRASHES, crashes_engines
from draftlane.frontend.vllm.validation import Request


@dataclass(slots=True)
class Attempt:
    request: Request
    lane: Lane
    has_longer_lane: bool
    """If the answer might not fit here, another lane can take the request."""
    record: RequestRecord
    limits: Limits
    metrics: StreamMetrics
    prompt_logprobs: int = 0
    """How many it has asked for."""
    cached_tokens: int = 0
    report: RequestReport | None = None

    def on_engine_data(self, engine_data: Json) -> None:
        if CRASHED in engine_data:
            self.record.crashed.add(engine_data[CRASHED])
            if len(self.record.crashed) >= MAX_CRASHES:
                raise crashes_engines()
        if PROMPT_TOKENS in engine_data:
            self.record.prompt_tokens = len(engine_data[PROMPT_TOKENS])
        self.record.on_engine_data(engine_data)
        self.report = RequestReport.from_engine_data(engine_data) or self.report
