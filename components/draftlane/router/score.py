"""When would this lane finish a request of this kind? Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from draftlane.cluster.latency import LatencyModel
from draftlane.cluster.messages import RoutingFeatures, WorkerReport
from draftlane.router.latency_model import pooled, step_seconds

UNKNOWN_ANSWER_TOKENS = 256
KV_FULL = 0.9


@dataclass(frozen=True)
class LaneState:
    workers: int
    requests: int
    """Running and waiting, on all of its workers."""
    max_batch_size: float
    latency: LatencyModel

    @classmethod
    def of(cls, serving: Sequence[WorkerReport]) -> Self:
        return cls(
            workers=len(serving),
            requests=sum(each.stats.running + each.stats.queued for each in serving),
            max_batch_size=fmean(map(_capacity, serving)),
            latency=pooled(each.latency for each in serving),
        )


def answer_tokens(features: RoutingFeatures, lanes: Sequence[LaneState]) -> float:
    """One guess for all lanes: they give the same answers, and only differ in how fast."""
    seen = [lane.latency.kinds[features.kind].tokens for lane in lanes if features.kind in lane.latency.kinds]
    tokens = fmean(seen) if seen else UNKNOWN_ANSWER_TOKENS
    return min(tokens, features.max_tokens or tokens)


def finish_seconds(lane: LaneState, kind: str, tokens: float, unreported: int) -> float | None:
    """`unreported` requests went there too lately to be in its reports. None if it was never timed."""
    load = 1 + (lane.requests + unreported) / lane.workers
    step = step_seconds(lane.latency, min(load, lane.max_batch_size))
    if step is None:
        return None
    known = lane.latency.kinds.get(kind)
    if known is not None:
        prefill, tokens_per_step = known.prefill_seconds, known.tokens_per_step
    else:
        prefill = step
        tokens_per_step = fmean([each.tokens_per_step for each in lane.latency.kinds.values()] or [1])
    batches_ahead = max(load / lane.max_batch_size, 1)
    return prefill + tokens / tokens_per_step * step * batches_ahead


def _capacity(worker: WorkerReport) -> int:
    """With long prompts the KV cache fills before the batch does."""
    is_full = worker.stats.waiting and worker.stats.kv_usage >= KV_FULL
    return max(worker.stats.running, 1) if is_full else worker.max_batch_size
