"""What `GET /draftlane/status` and `/draftlane/policy` answer.

Field names are public JSON keys. These are plain dataclasses, so that `draftlane status` starts quickly.
"""

from dataclasses import dataclass, field
from typing import Literal

Depth = int | Literal["auto"]
Baseline = Literal["no drafter", "depth 0"]
"""What a speedup is measured against: a plain lane, or the same engine in steps that verify no draft."""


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
    by_source: dict[str, SourceStatus]


@dataclass(frozen=True)
class WindowStatus:
    """The last few seconds, or for a lane the time that `since` asks for. None is "nothing to measure"."""

    seconds: float
    """The window's length."""
    tokens_per_second: float
    time_to_first_token_seconds: float | None
    """The mean, from a request's arrival at the worker."""
    time_per_output_token_seconds: float | None
    """The mean for one request, after its first token."""
    tokens_per_step: float | None
    """For one request, the target's own token included."""
    per_position: list[float]
    """The share of steps that accepted each draft position, up to the last that any did."""
    timed_share: float | None
    """The share of the engine's steps whose time the governor could learn from."""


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
class EngineSetup:
    """What vLLM settled on as it started."""

    device: str
    runner: str
    is_asynchronous: bool
    attention: list[str]
    drafter_attention: list[str]
    planned_graph_mode: str
    graph_mode: str
    """An attention backend can rule out the planned one."""
    graphs: int
    block_size: int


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
    """Since the worker started."""
    policy: WorkerPolicyStatus
    withdrawn: bool
    host: str
    engine_version: str | None
    """None where another engine does not say."""
    version: str | None = None
    """Draftlane's."""
    window: WindowStatus | None = None
    """None until two reports have arrived."""
    speedup: float | None = None
    """Decode speed in the window, over that of the baseline at the same load."""
    speedup_baseline: Baseline | None = None
    speedup_unknown: str | None = None
    """Why `speedup` is None, as a sentence for an operator."""
    setup: EngineSetup | None = None
    """None from another engine than vLLM."""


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
    window: WindowStatus | None = None
    speedup: float | None = None
    speedup_baseline: Baseline | None = None
    speedup_unknown: str | None = None
    """These four are as in `WorkerStatus`, over all of the lane's workers."""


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
    host: str
    engine_version: str | None
    version: str | None = None


@dataclass(frozen=True)
class LostWorkerStatus:
    """A worker that fell silent without saying that it was leaving."""

    id: str
    model: str
    lane: str | None
    """None for a prefill worker."""
    silent_seconds: int


@dataclass(frozen=True, order=True)
class ComponentStatus:
    """The frontends or the routers of one machine and one version of Draftlane."""

    role: str
    host: str
    version: str


@dataclass(frozen=True)
class TeamStatus:
    """A name in the keys file, over all frontends. The empty name stands for all other requests."""

    name: str
    running: int
    waiting: int
    requests: int
    tokens: int
    refused: int
    """These three count from each frontend's start. Tokens are those of prompts and of answers."""


@dataclass(frozen=True)
class Status:
    ready: bool
    lanes: list[LaneStatus]
    prefill_workers: list[PrefillWorkerStatus]
    lost_workers: list[LostWorkerStatus] = field(default_factory=list)
    nats_connected: bool = True
    """While it is false, an empty list of workers means "unknown"."""
    alerts: list[str] = field(default_factory=list)
    """Those that concern no one lane."""
    version: str | None = None
    """That of the frontend that answers."""
    components: list[ComponentStatus] = field(default_factory=list)
    teams: list[TeamStatus] = field(default_factory=list)
    """A named key is shown only its own."""
    share_memory: str | None = None


@dataclass(frozen=True)
class PolicyStatus:
    """A lane's stored policy. None leaves a setting as the workers were started."""

    model: str
    lane: str
    depth: Depth | None
    max_depth: int | None
    weight: float | None
    ttft_seconds: float | None = None
    tpot_seconds: float | None = None
    ready: bool = True
    """False for a lane that cannot serve, such as one without a worker."""
