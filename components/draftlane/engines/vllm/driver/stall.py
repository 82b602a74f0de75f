"""Notices an engine core that is alive and does nothing, without mistaking a long step for that."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from draftlane.child_cleanup import API_SERVER_MARK

BUSY_FACTOR = 30
"""A step that uses the processor gets this many times longer: a hung GPU and a compiler look alike."""


@dataclass
class StallWatch:
    """The caller supplies the time."""

    seconds: float
    _steps: int = -1
    _stepped_at: float = 0.0
    _work: float = -1.0
    _worked_at: float = 0.0

    def has_stalled(self, now: float, has_requests: bool, steps: int, work: Callable[[], float]) -> bool:
        """`work` gives any number that changes while the engine's processes run. It may be slow."""
        if steps != self._steps or not has_requests:
            self._steps, self._stepped_at, self._worked_at = steps, now, now
        elif (done := work()) != self._work:
            self._work, self._worked_at = done, now
        return now - self._worked_at > self.seconds or now - self._stepped_at > BUSY_FACTOR * self.seconds


def work_of_children() -> float:
    """Processor time and wake-ups. A compiler that the engine has started counts too."""
    total = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if API_SERVER_MARK not in child.cmdline():
                total += sum(child.cpu_times()) + sum(child.num_ctx_switches())
    return total
