"""What `GET /draftlane/status` and `/draftlane/policy` answer.

Field names are public JSON keys. These are plain dataclasses, so that `draftlane status` starts quickly.
"""

from dataclasses import dataclass, field
from typing import Literal

Depth = int | Literal["auto"]


@dataclass(frozen=True)
class SourceStatus:
    drafted: int
    accepted: int


@dataclass(frozen=True)
class SpeculationStatus:
    steps: int
    drafted: int
    accepted: int
    mean_accepted_length: float
    per_position: list[float]
    """For each draft position, the share of steps in which it was accepted."""
    by_source: dict[str, SourceStatus] = field(default_factory=dict)
    """Empty from an older frontend."""


@dataclass(frozen=True)
class DepthEstimateStatus:
    depth: int
    tokens_per_step: float | None
    step_seconds: float | None


@dataclass(frozen=True)
class GovernorStatus:
    mode: str
    reason: str
    depth: float
    ceiling: int
    batch_size: int
    acceptance: list[float | None]
    estimates: list[DepthEstimateStatus]


@dataclass(frozen=True)
class WorkerPolicyStatus:
    """The policy that a worker has taken up."""

    depth: int | None
    max_depth: int | None


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    engine: str
    running: int
    waiting: int
    kv_usage: float
    prompt_tokens: int
    cached_prompt_tokens: int
    transferred_prompt_tokens: int
    generated_tokens: int
    governor: GovernorStatus | None
    speculation: SpeculationStatus
    policy: WorkerPolicyStatus
    withdrawn: bool


@dataclass(frozen=True)
class LaneStatus:
    model: str
    lane: str
    role: str
    method: str | None
    drafter: str | None
    context_length: int
    refuses: list[str]
    weight: float | None
    speculation: SpeculationStatus
    workers: list[WorkerStatus]
    ready: bool
    alert: str | None
    routed: dict[str, int]
    """The requests that this frontend sent here, by reason."""
    prefill_workers: list[str]


@dataclass(frozen=True)
class PrefillWorkerStatus:
    id: str
    engine: str
    model: str
    running: int
    waiting: int
    kv_usage: float
    prompt_tokens: int
    lanes: list[str]
    unpaired: dict[str, list[str]]
    """For each decode lane that it cannot join, the settings that differ."""


@dataclass(frozen=True)
class Status:
    ready: bool
    lanes: list[LaneStatus]
    prefill_workers: list[PrefillWorkerStatus]


@dataclass(frozen=True)
class PolicyStatus:
    """A lane's stored policy. None leaves a setting as the workers were started."""

    model: str
    lane: str
    depth: Depth | None
    max_depth: int | None
    weight: float | None
