"""The latest report of each live worker. The caller supplies the time."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from draftlane.cluster.messages import REPORT_SECONDS, Heartbeat, WorkerReport

SILENCE_SECONDS = 10 * REPORT_SECONDS
"""A worker that has not reported for this long is forgotten."""

Report = TypeVar("Report", bound=Heartbeat)


class WorkerRegistry(Generic[Report]):
    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, Report]] = {}  # The longest silent comes first.

    def hear(self, report: Report, now: float) -> None:
        self._heard.pop(report.worker, None)
        if not report.leaving:
            self._heard[report.worker] = (now, report)
        self._forget(now)

    def live(self, now: float) -> list[Report]:
        self._forget(now)
        return [report for _, report in self._heard.values()]

    def heard_since(self, moment: float) -> list[Report]:
        return [report for heard, report in self._heard.values() if heard >= moment]

    def remove(self, lease: int) -> str | None:
        """The name of the worker that held it."""
        worker = next((report.worker for _, report in self._heard.values() if report.lease == lease), None)
        return None if worker is None else self._heard.pop(worker)[1].worker

    def _forget(self, now: float) -> None:
        while self._heard:
            worker, (heard, _) = next(iter(self._heard.items()))
            if now - heard <= SILENCE_SECONDS:
                break
            del self._heard[worker]


def by_lane(reports: Iterable[WorkerReport]) -> dict[str, list[WorkerReport]]:
    """Keyed by lane address."""
    lanes: dict[str, list[WorkerReport]] = {}
    for report in reports:
        lanes.setdefault(report.lane.address, []).append(report)
    return lanes
