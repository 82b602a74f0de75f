"""Estimates from the latency that workers report. Pure."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from statistics import fmean

from draftlane.cluster.latency import KindLatency, LatencyModel


def step_seconds(model: LatencyModel, batch_size: float) -> float | None:
    """Interpolates between points and extrapolates past the last. One point gives a flat, hopeful line."""
    if not model.steps:
        return None
    upper = min(bisect(model.steps, (batch_size, 0.0)), len(model.steps) - 1)
    if upper == 0:
        return model.steps[0][1]
    (small, fast), (large, slow) = model.steps[upper - 1 : upper + 1]
    slope = (slow - fast) / (large - small)
    if batch_size <= large:
        return fast + slope * (batch_size - small)
    # The two points may be close, so their slope is held between flat and proportional.
    return slow + min(max(slope, 0), slow / large) * (batch_size - large)


def pooled(models: Iterable[LatencyModel]) -> LatencyModel:
    """The mean latency of a lane's workers."""
    steps: dict[int, list[tuple[float, float]]] = {}
    kinds: dict[str, list[tuple[float, float, float]]] = {}
    for model in models:
        for batch_size, seconds in model.steps:
            steps.setdefault(round(batch_size).bit_length(), []).append((batch_size, seconds))
        for kind, each in model.kinds.items():
            kinds.setdefault(kind, []).append((each.tokens, each.tokens_per_step, each.prefill_seconds))
    return LatencyModel(
        tuple((batch, seconds) for batch, seconds in sorted(map(_means, steps.values()))),
        {kind: KindLatency(*_means(rows)) for kind, rows in kinds.items()},
    )


def _means(rows: Sequence[Sequence[float]]) -> list[float]:
    return [fmean(column) for column in zip(*rows, strict=True)]
