"""How fast a worker answers, as its clients feel it: step time by load, and yield by kind of request."""

from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

STEPS_REMEMBERED = 100
REQUESTS_REMEMBERED = 8
MAX_KINDS = 32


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

    def step_seconds(self, batch_size: float) -> float | None:
        """Between points a line; past the last, its slope. With one point that is flat, hence hopeful."""
        if not self.steps:
            return None
        upper = min(bisect(self.steps, (batch_size, 0.0)), len(self.steps) - 1)
        if upper == 0:
            return self.steps[0][1]
        (small, fast), (large, slow) = self.steps[upper - 1 : upper + 1]
        if batch_size <= large:
            return fast + (slow - fast) * (batch_size - small) / (large - small)
        # The two points may be close, so their slope is held between flat and proportional.
        return slow + min(max((slow - fast) / (large - small), 0), slow / large) * (batch_size - large)


def pooled(paces: Iterable[LatencyModel]) -> LatencyModel:
    """The mean pace of a lane's workers."""
    steps: dict[int, list[tuple[float, float]]] = {}
    kinds: dict[str, list[tuple[float, float, float]]] = {}
    for pace in paces:
        for point in pace.steps:
            steps.setdefault(round(point[0]).bit_length(), []).append(point)
        for kind, each in pace.kinds.items():
            kinds.setdefault(kind, []).append((each.tokens, each.tokens_per_step, each.prefill_seconds))
    return LatencyModel(
        tuple((batch, seconds) for batch, seconds in sorted(map(_means, steps.values()))),
        {kind: KindLatency(*_means(rows)) for kind, rows in kinds.items()},
    )


class LatencyMeter:
    """Moving averages. Each starts as a plain mean, so that its first sample does not linger."""

    def __init__(self) -> None:
        self._steps: dict[int, list[float]] = {}
        self._kinds: dict[str, list[float]] = {}

    def step(self, batch_size: int, seconds: float) -> None:
        """One request's wait between two chunks. Others' prefills count, since it waits for those too."""
        average = self._steps.setdefault(batch_size.bit_length(), [0.0, 0.0, 0.0])
        _blend(average, (batch_size, seconds), STEPS_REMEMBERED * batch_size)

    def finish(self, kind: str, tokens: int, steps: int, prefill_seconds: float) -> None:
        if kind in self._kinds or len(self._kinds) < MAX_KINDS:
            average = self._kinds.setdefault(kind, [0.0, 0.0, 0.0, 0.0])
            _blend(average, (tokens, steps, prefill_seconds), REQUESTS_REMEMBERED)

    def pace(self) -> LatencyModel:
        return LatencyModel(
            tuple(sorted((batch_size, seconds) for _, batch_size, seconds in self._steps.values())),
            {
                kind: KindLatency(tokens, tokens / steps, first)
                for kind, (_, tokens, steps, first) in self._kinds.items()
            },
        )


def _blend(average: list[float], sample: Sequence[float], memory: int) -> None:
    """`average` is the number of samples, then the means."""
    average[0] = min(average[0] + 1, memory)
    for place, value in enumerate(sample, start=1):
        average[place] += (value - average[place]) / average[0]


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    return [fmean(column) for column in zip(*rows, strict=True)]
