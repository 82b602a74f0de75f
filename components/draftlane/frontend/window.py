"""What workers did in the last few seconds, from the running totals in their reports. Pure."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from draftlane.cluster.messages import EngineStats, WorkerReport
from draftlane.speculation.depth import StepTotals
from draftlane.speculation.stats import SpecDecodeStats

WINDOW_SECONDS = 10.0


@dataclass(frozen=True)
class Mean:
    total: float = 0.0
    count: int = 0

    def __add__(self, other: "Mean") -> "Mean":
        return Mean(self.total + other.total, self.count + other.count)

    def __sub__(self, other: "Mean") -> "Mean":
        return Mean(self.total - other.total, self.count - other.count)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count > 0 else None


@dataclass(frozen=True)
class Window:
    """Of one worker, or the sum over several."""

    seconds: float = 0.0
    tokens: int = 0
    tokens_per_second: float = 0.0
    first_token_seconds: Mean = Mean()
    output_token_seconds: Mean = Mean()
    batch_size: Mean = Mean()
    """Of one worker, while it had requests."""
    spec_decode: SpecDecodeStats = field(default_factory=SpecDecodeStats)
    steps: StepTotals = field(default_factory=StepTotals)

    def __add__(self, other: "Window") -> "Window":
        return Window(
            seconds=max(self.seconds, other.seconds),
            tokens=self.tokens + other.tokens,
            tokens_per_second=self.tokens_per_second + other.tokens_per_second,
            first_token_seconds=self.first_token_seconds + other.first_token_seconds,
            output_token_seconds=self.output_token_seconds + other.output_token_seconds,
            batch_size=self.batch_size + other.batch_size,
            spec_decode=self.spec_decode + other.spec_decode,
            steps=self.steps + other.steps,
        )


class RecentReports:
    """Each worker's reports of the last `WINDOW_SECONDS`. The caller supplies the time."""

    def __init__(self) -> None:
        self._reports: dict[str, deque[tuple[float, EngineStats]]] = {}  # The longest silent comes first.

    def on_report(self, report: WorkerReport, now: float) -> Window | None:
        """Returns what the worker did since its report before, if that is known."""
        reports = self._reports.pop(report.worker, deque())
        work = _window([reports[-1], (now, report.stats)]) if reports and reports[-1][0] < now else None
        self._reports[report.worker] = reports
        reports.append((now, report.stats))
        while reports[0][0] < now - WINDOW_SECONDS:
            reports.popleft()
        while next(iter(self._reports.values()))[-1][0] < now - WINDOW_SECONDS:
            del self._reports[next(iter(self._reports))]
        return work

    def window(self, workers: Iterable[WorkerReport]) -> Window | None:
        """None until one of the workers has reported twice."""
        histories = [self._reports.get(worker.worker, ()) for worker in workers]
        windows = [_window(history) for history in histories if history and history[-1][0] > history[0][0]]
        return sum(windows, Window()) if windows else None


def _window(reports: Sequence[tuple[float, EngineStats]]) -> Window:
    (start, before), (end, after) = reports[0], reports[-1]
    tokens = after.generated_tokens - before.generated_tokens
    first_tokens = _latency(after, "time_to_first_token") - _latency(before, "time_to_first_token")
    waits = _latency(after, "inter_token_latency") - _latency(before, "inter_token_latency")
    batch_sizes = [stats.running for _, stats in reports if stats.running]
    return Window(
        seconds=end - start,
        tokens=tokens,
        tokens_per_second=tokens / (end - start),
        first_token_seconds=first_tokens,
        output_token_seconds=Mean(waits.total, tokens - first_tokens.count) if waits.count else Mean(),
        batch_size=Mean(sum(batch_sizes), len(batch_sizes)),
        spec_decode=after.spec_decode - before.spec_decode,
        steps=_steps(after) - _steps(before),
    )


def _latency(stats: EngineStats, name: str) -> Mean:
    if stats.requests is None:
        return Mean()
    histogram = stats.requests.histograms[f"{name}_seconds"]
    return Mean(histogram.total, sum(histogram.counts.values()))


def _steps(stats: EngineStats) -> StepTotals:
    return (stats.governor and stats.governor.totals) or StepTotals()
