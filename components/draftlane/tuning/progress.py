"""Says how far a long job is, and how long it has left."""

import math
import sys
import time
from typing import Any, TextIO

from tqdm import tqdm

LOG_LINE_SECONDS = 10
REDRAW_SECONDS = 0.2


class Progress(tqdm):  # type: ignore[misc]
    """A bar on a terminal. Anywhere else it is a whole line every few seconds, so that a log stays readable.

    It counts to `total`, or runs until `deadline` (by `time.monotonic`), or to whichever comes first.
    """

    monitor_interval = 0  # No thread, because a training stage forks.

    def __init__(
        self,
        label: str,
        total: int | None = None,
        deadline: float = math.inf,
        file: TextIO | None = None,
    ) -> None:
        self._deadline = deadline
        file = file or sys.stderr
        is_terminal = file.isatty()
        template = "{desc} {n} of {total}{time_left}" if total else "{desc}{time_left}"
        if total and is_terminal:
            template += " |{bar:20}|"
        super().__init__(
            desc=label,
            total=total,
            bar_format=template,
            file=file if is_terminal else _WholeLines(file),
            mininterval=REDRAW_SECONDS if is_terminal else LOG_LINE_SECONDS,
            miniters=0,
        )

    def show(self, label: str) -> None:
        self.set_description_str(label, refresh=False)
        self.update(0)

    def finish(self, label: str) -> None:
        self._deadline = math.inf
        self.set_description_str(label, refresh=False)
        self.close()

    @property
    def format_dict(self) -> dict[str, Any]:
        values = super().format_dict
        return {**values, "time_left": self._time_left(values["elapsed"])}

    def _time_left(self, elapsed: float) -> str:
        if self.n == self.total:
            return ""
        until_deadline = max(0.0, self._deadline - time.monotonic())
        if self.total and self.n:
            at_this_rate = elapsed * (self.total - self.n) / self.n
            return f", about {duration(min(at_this_rate, until_deadline))} left"
        if until_deadline < math.inf:
            return f", at most {duration(until_deadline)} left"
        return ""


class _WholeLines:
    """Turns each of tqdm's redrawings into a line, and leaves out one that repeats the last."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._last = ""

    def write(self, text: str) -> None:
        line = text.strip()
        if line and line != self._last:
            print(line, file=self._file, flush=True)
            self._last = line

    def flush(self) -> None:
        pass


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 120 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
