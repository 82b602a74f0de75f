"""One try at answering a request, on one lane."""

from dataclasses import dataclass

from draftlane.cluster.messages import CRASHED, PROMPT_TOKENS, Json, Lane, RequestReport
from draftlane.frontend.admin.stream_metrics import StreamMetrics
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limiter import Slot
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.http.record import RequestRecord
from draftlane.frontend.retry import MAX_CRASHES, crashes_engines
from draftlane.frontend.teams.admission import Turn
from draftlane.frontend.vllm.validation import Request


@dataclass(slots=True)
class Attempt:
    request: Request
    lane: Lane
    has_longer_lane: bool
    """If the answer might not fit here, another lane can take the request."""
    memory_tenant: str | None
    record: RequestRecord
    limits: Limits
    metrics: StreamMetrics
    slot: Slot
    turn: Turn | None
    """None for the routes that only count."""
    logprobs: int = 0
    """How many its answer holds, or is expected to."""
    prompt_logprobs: int = 0
    """How many it has asked for."""
    cached_tokens: int = 0
    report: RequestReport | None = None

    def on_prompt(self, tokens: int) -> None:
        """It is charged even if the client leaves before the first token."""
        if self.request.searches_beams and self.record.prompt_tokens:  # vLLM sends it again at each step.
            return
        self.record.on_prompt(tokens)
        if self.turn:
            self.turn.count(self.record.prompt_tokens)

    def on_tokens(self, count: int, logprobs_each: int) -> None:
        record = self.record
        record.on_tokens(count)
        if self.turn:
            self.turn.count(record.prompt_tokens + record.completion_tokens)
            self.turn.on_output()
        self.slot.charge_answer(tokens=count)
        if logprobs_each and self.request.holds_whole_answer:
            self.hold_logprobs(record.completion_tokens * logprobs_each)

    def hold_logprobs(self, total: int) -> None:
        if total > (limit := self.limits.max_answer_logprobs):
            problem = f"The answer would hold more than {limit} logprobs. Stream it, or ask for fewer"
            raise ApiError.over_limit(400, problem, "max_answer_logprobs", "logprobs")
        if total > self.logprobs:
            self.slot.charge_answer(logprobs=total - self.logprobs)
            self.logprobs = total

    def on_engine_data(self, engine_data: Json) -> None:
        if CRASHED in engine_data:
            self.record.crashed.add(engine_data[CRASHED])
            if len(self.record.crashed) >= MAX_CRASHES:
                raise crashes_engines()
        if PROMPT_TOKENS in engine_data:
            self.record.prompt_tokens = len(engine_data[PROMPT_TOKENS])
        self.record.on_engine_data(engine_data)
        self.report = RequestReport.from_engine_data(engine_data) or self.report
