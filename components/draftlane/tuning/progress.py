"""Says how far a long job is, and how long it has left."""

import math
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import TextIO

LINE_SECONDS = 10
"""Between lines, where the output is not a terminal."""
REDRAW_SECONDS = 0.2


class StatusLine:
    """On a terminal, each text replaces the last."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._is_terminal = stream, stream.isatty()
        self._due = 0.0

    def show(self, text: str) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + (REDRAW_SECONDS if self._is_terminal else LINE_SECONDS)
            self._print(text, "\r" if self._is_terminal else "\n")

    def finish(self, text: str) -> None:
        self._print(text, "\n")

    def _print(self, text: str, end: str) -> None:
        print(text + "\x1b[K" * self._is_terminal, end=end, file=self._stream, flush=True)


class Progress:
    def __init__(self, unit: str, kinds: Iterable[Hashable], deadline: float = math.inf) -> None:
        """`kinds` has an entry for each step. Steps of one kind take about as long."""
        self._unit, self._left = unit, Counter(kinds)
        self._total, self._deadline = self._left.total(), deadline
        self._seconds: dict[Hashable, list[float]] = defaultdict(list)
        self._line = StatusLine(sys.stderr)

    @contextmanager
    def step(self, kind: Hashable = None) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._seconds[kind].append(time.monotonic() - start)
        self._left[kind] -= 1
        self._show()

    def _show(self) -> None:
        means = {kind: fmean(seconds) for kind, seconds in self._seconds.items()}
        seconds = sum(count * means.get(kind, max(means.values())) for kind, count in self._left.items())
        seconds = min(seconds, max(0, self._deadline - time.monotonic()))
        left = self._left.total()
        line = f"{self._unit.capitalize()} {self._total - left} of {self._total}"
        if left:
            self._line.show(f"{line}, about {duration(seconds)} left")
        else:
            self._line.finish(line)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
