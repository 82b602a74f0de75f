"""What each lane did in the last day, whichever of its workers did it. Pure: the caller supplies the time."""

from dataclasses import dataclass, field, replace

from draftlane.cluster.messages import REPORT_SECONDS, WorkerReport
from draftlane.frontend.window import Window

HISTORY_SECONDS = 24 * 3600
_SHORTEST_SPAN_SECONDS = 2
_SPAN_PER_AGE = 0.02
"""Older spans are longer, so that a day takes a few hundred of them."""


@dataclass
class LaneHistory:
    last_report: WorkerReport
    spans: list[tuple[float, Window]] = field(default_factory=list)
    """When each began, and what was done in it. The oldest comes first."""

    def window(self, seconds: float, now: float) -> Window | None:
        """Of the spans that began in the last `seconds`."""
        spans = [(start, work) for start, work in self.spans if start >= now - seconds]
        if not spans:
            return None
        total, length = sum((work for _, work in spans), Window()), now - spans[0][0]
        return replace(total, seconds=length, tokens_per_second=total.tokens / length)


class History:
    def __init__(self) -> None:
        self.lanes: dict[str, LaneHistory] = {}
        """By address. It includes those whose workers have left."""

    def add(self, report: WorkerReport, work: Window, now: float) -> None:
        """`work` is what the worker did since its report before."""
        lane = self.lanes.setdefault(report.lane.address, LaneHistory(report))
        lane.last_report = report
        if lane.spans and now - lane.spans[-1][0] < _SHORTEST_SPAN_SECONDS:
            lane.spans[-1] = (lane.spans[-1][0], lane.spans[-1][1] + work)
            return
        lane.spans = _thinned([*lane.spans, (now - min(work.seconds, REPORT_SECONDS), work)], now)
        oldest = now - HISTORY_SECONDS
        self.lanes = {address: each for address, each in self.lanes.items() if each.spans[-1][0] >= oldest}


def _thinned(spans: list[tuple[float, Window]], now: float) -> list[tuple[float, Window]]:
    kept: list[tuple[float, Window]] = []
    for start, work in spans:
        if kept and start - kept[-1][0] < _SPAN_PER_AGE * (now - start):
            kept[-1] = (kept[-1][0], kept[-1][1] + work)
        elif start >= now - HISTORY_SECONDS:
            kept.append((start, work))
    return kept
