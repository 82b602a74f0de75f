"""The latest report of each live worker. The caller supplies the time."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from draftlane.cluster.messages import REPORT_SECONDS, Heartbeat, WorkerReport

SILENCE_SECONDS = 10 * REPORT_SECONDS
"""A worker that has not reported for this long is forgotten."""

Report = TypeVar("Report", bound=Heartbeat)


class WorkerRegistry(Generic[Report]):
    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Report]] = {}  # The longest silent comes first.

    def on_report(self, report: Report, now: float) -> None:
        self._reports.pop(report.worker, None)
        if not report.leaving:
            self._reports[report.worker] = (now, report)
        self._expire(now)

    def live(self, now: float) -> list[Report]:
        self._expire(now)
        return [report for _, report in self._reports.values()]

    def reported_since(self, moment: float) -> list[Report]:
        return [report for received, report in self._reports.values() if received >= moment]

    def remove(self, lease: int) -> str | None:
        """The name of the worker that held it."""
        for worker, (_, report) in self._reports.items():
            if report.lease == lease:
                del self._reports[worker]
                return worker
        return None

    def _expire(self, now: float) -> None:
        while self._reports:
            worker, (received, _) = next(iter(self._reports.items()))
            if now - received <= SILENCE_SECONDS:
                break
            del self._reports[worker]


def by_lane(reports: Iterable[WorkerReport]) -> dict[str, list[WorkerReport]]:
    """Keyed by lane address."""
    lanes: dict[str, list[WorkerReport]] = {}
    for report in reports:
        lanes.setdefault(report.lane.address, []).append(report)
    return lanes
