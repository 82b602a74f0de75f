"""Whether drafting pays, for a worker or a lane. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftlane.cluster.messages import WorkerReport
from draftlane.cluster.status import Baseline
from draftlane.frontend.window import Window
from draftlane.router.latency_model import pooled, step_seconds

SIMILAR_LOAD = 1.5
"""A plain lane is a baseline if it has been timed at a batch size within this factor."""

_IDLE = "Nothing was decoded in this time."
_NO_BASELINE_YET = "No step without drafts has been timed at this load yet. That can take 400 steps."
_UNTIMED = "Its steps are nearly all prefill, so their decoding cannot be timed."
_NO_PLAIN_LANE = "It cannot time a step without drafts, and no plain lane of this model has run at this load."


@dataclass(frozen=True)
class Speedup:
    value: float | None = None
    baseline: Baseline | None = None
    unknown: str | None = None
    """Why there is no value, as a sentence for an operator."""
    samples: int = 0
    """The decode steps of single requests behind the value."""


def speedup(
    workers: Sequence[WorkerReport], window: Window | None, lanes: Mapping[str, Sequence[WorkerReport]]
) -> Speedup:
    """`workers` are some or all of one lane's, and `window` is theirs. `lanes` has every lane's workers."""
    if not workers:
        return Speedup(unknown="No worker is reporting.")
    lane = workers[0].lane
    if lane.method is None:
        return Speedup(1.0, "no drafter")
    if window is None or not (window.tokens_per_second or window.steps.steps):
        return Speedup(unknown=_IDLE)
    if any(worker.stats.governor and worker.stats.governor.totals for worker in workers):
        return _over_depth_zero(window)
    everyone = [worker for others in lanes.values() for worker in others]
    plain = [each for each in everyone if each.lane.model == lane.model and each.lane.method is None]
    return _over_plain_lane(window, plain)


def _over_depth_zero(window: Window) -> Speedup:
    steps = window.steps
    if not steps.steps:
        return Speedup(unknown=_IDLE)
    if not steps.timed_steps:
        return Speedup(unknown=_UNTIMED)
    if steps.decode_seconds <= 0:
        return Speedup(unknown=_NO_BASELINE_YET)
    samples = window.spec_decode.steps * steps.compared_steps // steps.steps
    return Speedup(steps.baseline_seconds / steps.decode_seconds, "depth 0", samples=samples)


def _over_plain_lane(window: Window, plain: Sequence[WorkerReport]) -> Speedup:
    """By the time for each token as a client feels it, which on both sides includes others' prefills."""
    batch_size, token_seconds = window.batch_size.value, window.output_token_seconds.value
    latency = pooled(worker.latency for worker in plain)
    if not batch_size or not token_seconds:
        return Speedup(unknown=_NO_PLAIN_LANE)
    plain_seconds = step_seconds(latency, batch_size)
    is_similar = any(1 / SIMILAR_LOAD <= timed / batch_size <= SIMILAR_LOAD for timed, _ in latency.steps)
    if plain_seconds is None or not is_similar:
        return Speedup(unknown=_NO_PLAIN_LANE)
    return Speedup(plain_seconds / token_seconds, "no drafter", samples=window.output_token_seconds.count)
