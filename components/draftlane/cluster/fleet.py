"""The latest report of each live worker. The caller supplies the time."""

from draftlane.cluster.messages import REPORT_SECONDS, WorkerReport

SILENCE_SECONDS = 10 * REPORT_SECONDS
"""A worker that has not reported for this long is forgotten."""


class Fleet:
    def __init__(self) -> None:
        self._heard: dict[str, tuple[float, WorkerReport]] = {}  # The longest silent comes first.

    def hear(self, report: WorkerReport, now: float) -> None:
        self._heard.pop(report.worker, None)
        if not report.leaving:
            self._heard[report.worker] = (now, report)
        self._forget(now)

    def by_lane(self, now: float) -> dict[str, list[WorkerReport]]:
        """Reports by lane address."""
        self._forget(now)
        lanes: dict[str, list[WorkerReport]] = {}
        for _, report in self._heard.values():
            lanes.setdefault(report.lane.address, []).append(report)
        return lanes

    def _forget(self, now: float) -> None:
        while self._heard:
            worker, (heard, _) = next(iter(self._heard.items()))
            if now - heard <= SILENCE_SECONDS:
                break
            del self._heard[worker]
