"""What crosses between the governor and the rest of the system: policy in, estimates out."""

from dataclasses import dataclass
from operator import add, sub


@dataclass(frozen=True)
class DepthPolicy:
    """An operator's limits on the governor. The engine's own ceiling bounds both."""

    depth: int | None = None
    """A pinned depth. None lets the governor choose."""
    max_depth: int | None = None


@dataclass(frozen=True)
class DepthEstimate:
    """What the governor expects of one depth under the present load. None is "not measured yet"."""

    depth: int
    tokens_per_step: float | None
    """For one request, the target's own token included."""
    step_seconds: float | None


@dataclass(frozen=True)
class StepTotals:
    """Running totals of an engine's decode steps. They add up over ranks, workers and time."""

    steps: int = 0
    timed_steps: int = 0
    compared_steps: int = 0
    """The timed steps at a load whose baseline was known. The next two fields are sums over these."""
    decode_seconds: float = 0.0
    baseline_seconds: float = 0.0
    """What their tokens would have taken at depth 0. Over `decode_seconds`, that is the speedup."""

    def __add__(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "StepTotals") -> "StepTotals":
        return StepTotals(*map(sub, vars(self).values(), vars(other).values()))


@dataclass(frozen=True)
class GovernorState:
    mode: str
    depth: float
    """The depth chosen. Where each request has its own, the mean over the batch."""
    ceiling: int
    reason: str = ""
    """Why the governor is in this mode, as a sentence for an operator."""
    batch_size: int = 0
    acceptance: tuple[float | None, ...] = ()
    """For each position, the chance that the draft is accepted at least that far."""
    estimates: tuple[DepthEstimate, ...] = ()
    totals: StepTotals | None = None
    """None where a step without drafts cannot be timed alone."""
    chains: tuple[int, int] | None = None
    """Where drafts are fused: how many the model drafter has made, and how many of those began right."""
