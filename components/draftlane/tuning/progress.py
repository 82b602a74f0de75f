"""Says how far a long job is, and how long it has left."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean

LINE_SECONDS = 10
"""Between lines, where the output is not a terminal."""


class Progress:
    def __init__(self, unit: str, kinds: Iterable[Hashable]) -> None:
        """`kinds` has an entry for each step. Steps of one kind take about as long."""
        self._unit, self._left = unit, Counter(kinds)
        self._total = self._left.total()
        self._seconds: dict[Hashable, list[float]] = defaultdict(list)
        self._shown = 0.0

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
        left = self._left.total()
        line = f"{self._unit.capitalize()} {self._total - left} of {self._total}"
        line += f", about {duration(seconds)} left" * bool(left)
        if sys.stderr.isatty():
            print(f"{line}\x1b[K", end="\r" if left else "\n", file=sys.stderr, flush=True)
        elif not left or time.monotonic() > self._shown + LINE_SECONDS:
            self._shown = time.monotonic()
            print(line, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
