"""Measures how fast this worker answers, for the routers. Pure."""

from collections import defaultdict

from draftlane.cluster.latency import KindLatency, LatencyModel

STEPS_REMEMBERED = 100
REQUESTS_REMEMBERED = 8
MAX_KINDS = 32


class _MovingAverage:
    """Of several values at once. It starts as a plain mean, so that its first sample does not linger."""

    def __init__(self) -> None:
        self._count = 0
        self.means: list[float] = []

    def add(self, *sample: float, window: int) -> None:
        self._count = min(self._count + 1, window)
        pairs = zip(self.means or sample, sample, strict=True)
        self.means = [mean + (value - mean) / self._count for mean, value in pairs]


class LatencyMeter:
    def __init__(self) -> None:
        self._steps: dict[int, _MovingAverage] = defaultdict(_MovingAverage)
        self._kinds: dict[str, _MovingAverage] = defaultdict(_MovingAverage)

    def step(self, batch_size: int, seconds: float) -> None:
        """One request's wait between two outputs. Others' prefills count, since it waits for those too."""
        self._steps[batch_size.bit_length()].add(batch_size, seconds, window=STEPS_REMEMBERED * batch_size)

    def finish(self, kind: str, tokens: int, steps: int, prefill_seconds: float) -> None:
        if kind in self._kinds or len(self._kinds) < MAX_KINDS:
            self._kinds[kind].add(tokens, steps, prefill_seconds, window=REQUESTS_REMEMBERED)

    def snapshot(self) -> LatencyModel:
        points = sorted(average.means for average in self._steps.values())
        kinds = {}
        for kind, average in self._kinds.items():
            tokens, steps, prefill_seconds = average.means
            kinds[kind] = KindLatency(tokens, tokens / steps, prefill_seconds)
        return LatencyModel(tuple((batch_size, seconds) for batch_size, seconds in points), kinds)
