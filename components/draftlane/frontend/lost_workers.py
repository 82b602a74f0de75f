"""The workers that fell silent without saying that they were leaving. Pure: the caller supplies the time."""

import math

from draftlane.cluster.messages import REPORT_SECONDS, PrefillReport, WorkerReport
from draftlane.cluster.status import LostWorkerStatus

LOST_SECONDS = 4 * REPORT_SECONDS
"""Shorter than an eviction takes, so that a dead worker is listed as lost before it leaves its lane."""

REMEMBER_SECONDS = 600


class LostWorkers:
    def __init__(self) -> None:
        self._last_heard: dict[str, tuple[float, WorkerReport | PrefillReport]] = {}
        self._disconnected_at = -math.inf
        self._lost: set[str] = set()
        self._newcomers: dict[str, float] = {}
        """When each worker was first heard, until it has replaced a lost one."""

    def on_report(self, report: WorkerReport | PrefillReport, now: float) -> None:
        self._lost.discard(report.worker)
        if report.leaving:
            self._forget(report.worker)
        else:
            if report.worker not in self._last_heard:
                self._newcomers[report.worker] = now
            self._last_heard[report.worker] = (now, report)

    def update(self, now: float, bus_connected: bool) -> None:
        """Silence counts against a worker only while its reports could have arrived."""
        if not bus_connected:
            self._disconnected_at = now
        for worker, (heard_at, _) in list(self._last_heard.items()):
            if now - heard_at > REMEMBER_SECONDS:
                self._forget(worker)
            elif now - max(heard_at, self._disconnected_at) > LOST_SECONDS:
                self._lost.add(worker)
        for worker in sorted(self._lost):
            if replacement := self._replacement(worker):
                del self._newcomers[replacement]
                self._forget(worker)

    def status(self, now: float) -> list[LostWorkerStatus]:
        return [_status(*self._last_heard[worker], now) for worker in sorted(self._lost)]

    def _replacement(self, lost: str) -> str | None:
        heard_at, report = self._last_heard[lost]
        for worker, joined_at in self._newcomers.items():
            if joined_at > heard_at and _place(self._last_heard[worker][1]) == _place(report):
                return worker
        return None

    def _forget(self, worker: str) -> None:
        self._last_heard.pop(worker, None)
        self._newcomers.pop(worker, None)
        self._lost.discard(worker)


def _status(heard_at: float, report: WorkerReport | PrefillReport, now: float) -> LostWorkerStatus:
    return LostWorkerStatus(report.worker, *_place(report), round(now - heard_at))


def _place(report: WorkerReport | PrefillReport) -> tuple[str, str | None]:
    """Its model and its lane."""
    if isinstance(report, PrefillReport):
        return report.model, None
    return report.lane.model, report.lane.name
