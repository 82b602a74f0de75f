"""How fast a worker answers, as its clients feel it. Workers measure it, and routers estimate from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class KindLatency:
    tokens: float
    """The length of an answer."""
    tokens_per_step: float
    prefill_seconds: float
    """Without the wait in the queue, which belongs to the moment and not to the kind."""


@dataclass(frozen=True)
class LatencyModel:
    steps: tuple[tuple[float, float], ...] = ()
    """(batch size, seconds a step), by rising batch size: one point for each doubling that has been seen."""
    kinds: Mapping[str, KindLatency] = field(default_factory=dict)
