"""What is known of one request, for the access log, its trace and usage. It holds none of its text."""

import re
import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from uuid import uuid4

from draftlane.cluster.messages import Json, Lane, WorkerTrace
from draftlane.frontend.teams.team import Caller

if TYPE_CHECKING:
    from draftlane.frontend.vllm.tracing import RequestTrace

_USABLE_ID = re.compile(rb"[!-~]{1,256}")


def request_id(sent: bytes) -> str:
    """The client's `X-Request-Id`, or a new one if that cannot go in a header and a log line."""
    return sent.decode() if _USABLE_ID.fullmatch(sent) else uuid4().hex


@dataclass(slots=True)
class RequestRecord:
    """It is filled in as the request goes along."""

    id: str
    """Not unique, since the client may choose it."""
    caller: Caller = field(default_factory=Caller)
    arrived: float = field(default_factory=time.monotonic)
    model: str | None = None
    lane: str | None = None
    """Set with `model`, once a lane is chosen."""
    adapter: str | None = None
    waited_seconds: float = 0.0
    """In the frontend's queue."""
    prompt_tokens: int = 0
    """As in the answer's `usage`: each prompt counts once, whatever `n`."""
    cached_prompt_tokens: int = 0
    completion_tokens: int = 0
    ttft_seconds: float | None = None
    workers: list[str] = field(default_factory=list)
    """More than one after a migration, or for several choices."""
    crashed: set[str] = field(default_factory=set)
    """The workers whose engines died while they ran it."""
    traces: dict[str, WorkerTrace] = field(default_factory=dict)
    """The latest of each stream."""
    spans: "RequestTrace | None" = None
    """Only with `--otlp-traces-endpoint`."""
    _cached: int = 0

    @property
    def key_name(self) -> str | None:
        return self.caller.team.name or None

    def on_queued(self) -> None:
        if self.spans:
            self.spans.enter("queue")

    def on_attempt(self, lane: Lane, asked_for: str) -> None:
        self.model, self.lane = lane.model, lane.name
        self.adapter = asked_for if lane.adapter(asked_for) else None
        self.prompt_tokens = self.completion_tokens = 0
        if self.spans:
            self.spans.enter("render", lane=lane.name)

    def on_prompt(self, tokens: int) -> None:
        if self.spans and not self.prompt_tokens:
            self.spans.enter("prefill")
        self.prompt_tokens += tokens

    def on_tokens(self, count: int) -> None:
        if self.ttft_seconds is None:
            self.ttft_seconds = self.age_seconds
        self.completion_tokens += count
        if self.spans and count:
            self.spans.on_tokens()

    def on_engine_data(self, engine_data: Json) -> None:
        trace = WorkerTrace.from_engine_data(engine_data)
        if trace is not None:
            if self.spans:
                self.spans.on_worker(trace)
            before = self.traces.get(trace.stream)
            self.traces[trace.stream] = trace
            if trace.worker not in self.workers:
                self.workers.append(trace.worker)
            # The choices of one prompt can each be a stream, and each find that prompt in the cache.
            self._cached += trace.cached_prompt_tokens - (before.cached_prompt_tokens if before else 0)
            self.cached_prompt_tokens = min(self._cached, self.prompt_tokens or self._cached)

    @property
    def age_seconds(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def queue_seconds(self) -> float | None:
        waits = [trace.queue_seconds for trace in self.traces.values() if trace.queue_seconds is not None]
        return self.waited_seconds + max(waits) if waits else self.waited_seconds or None

    @property
    def tokens_per_step(self) -> float | None:
        steps = sum(trace.steps for trace in self.traces.values())
        if not steps:
            return None
        return 1 + sum(trace.accepted for trace in self.traces.values()) / steps
