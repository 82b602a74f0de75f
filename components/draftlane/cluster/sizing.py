"""What workers measure for `draftlane plan`, and what it answers."""

from dataclasses import dataclass, field
from typing import NamedTuple


class RequestSize(NamedTuple):
    prompt_tokens: int
    """Without those that were cached."""
    steps: int
    tokens: int
    """These two count from after the first token. Speculation makes the steps fewer than the tokens."""


@dataclass
class Work:
    """What an engine has done since its worker's last report."""

    arrivals: int = 0
    seconds: float = 0.0
    """For which it had requests."""
    steps: float = 0.0
    request_steps: int = 0
    """Each step counts once for each request in it."""
    prompt_tokens: int = 0
    ended: list[RequestSize] = field(default_factory=list)
    """A sample of the requests that have ended."""


@dataclass(frozen=True)
class Targets:
    """Nine requests in ten should meet each."""

    ttft_seconds: float
    tpot_seconds: float


@dataclass(frozen=True)
class Fleet:
    workers: dict[str, int]
    """By role: `agg`, or `prefill` and `decode`."""
    ttft_seconds: float
    tpot_seconds: float
    """Both as expected at the 90th percentile."""
    is_extrapolated: bool
    """Its batches would be far larger than any that were measured."""

    @property
    def size(self) -> int:
        return sum(self.workers.values())


@dataclass(frozen=True)
class LanePlan:
    model: str
    lane: str
    workers: dict[str, int]
    """Those that it has now, by role."""
    requests_per_second: float | None = None
    aggregated: Fleet | None = None
    split: Fleet | None = None
    splitting_pays: bool | None = None
    problem: str | None = None
    """Why there is no advice."""
