"""Stops process groups: for a supervisor, or as a program of its own when that supervisor has been killed.

No signal handler sees SIGKILL, but a pipe closes however its writer ends. So each line of this program's
input lists the supervisor's children, and when the input ends it stops those of the last line.
"""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

_POLL_SECONDS = 0.05
_TEARDOWN_SECONDS = 20
"""How long a killed process may take to give back its GPU memory."""


def stop_groups(leaders: Sequence[int], is_overdue: Callable[[], bool]) -> None:
    """Asks each leader to end, newest first, and then kills what is left of its group."""
    for leader in reversed(leaders):
        with suppress(ProcessLookupError):
            os.kill(leader, signal.SIGTERM)
        while _group_of(leader) == leader and not is_overdue():
            time.sleep(_POLL_SECONDS)
        kill_group(leader)


def kill_group(leader: int) -> None:
    """Returns when the group's memory is free, because the next server may need it."""
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
    deadline = time.monotonic() + _TEARDOWN_SECONDS
    while _has_members(leader) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _has_members(group: int) -> bool:
    pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdecimal())
    return any(_group_of(pid) == group for pid in pids)


def _group_of(pid: int) -> int | None:
    """None once the process has ended, even if nobody has reaped it."""
    try:
        state, _, group, *_ = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else int(group)


def _watch(grace_seconds: float, folder: str) -> None:
    leaders: list[int] = []
    for line in sys.stdin:
        leaders = [int(word) for word in line.split()]
    deadline = time.monotonic() + grace_seconds
    stop_groups(leaders, lambda: time.monotonic() >= deadline)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _watch(float(sys.argv[1]), sys.argv[2])
