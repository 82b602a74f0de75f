"""Tells a worker whose drafter has broken from one that has hard prompts, or a bad day for all. Pure."""

from collections import deque
from collections.abc import Sequence
from statistics import median

from draftlane.cluster.health import COLLAPSED, Health

MIN_DRAFTS = 40
"""With fewer in a window, acceptance counts as not measured."""
RECOVERED = 1 / 2
"""A share of the peers' median. Its distance from `COLLAPSED` keeps a worker from flapping."""
USUAL_WINDOWS = 30
"""How many windows the usual acceptance remembers."""


class AcceptanceMonitor:
    """Every worker's window spans the same seconds, so a drop that hits all of them shows in all at once."""

    def __init__(self, window_seconds: float) -> None:
        self._window = window_seconds
        self._samples: deque[tuple[float, int, int]] = deque()
        self._behind_since: float | None = None
        self.acceptance: float | None = None
        self.usual: float | None = None

    def observe(self, now: float, drafts: int, accepted_first: int) -> None:
        """The counts are totals since the engine started."""
        elapsed = now - self._samples[-1][0] if self._samples else 0.0
        self._samples.append((now, drafts, accepted_first))
        while self._samples[0][0] < now - self._window:
            self._samples.popleft()
        _, drafts_then, accepted_then = self._samples[0]
        if drafts - drafts_then < MIN_DRAFTS:
            self.acceptance = None
            return
        self.acceptance = (accepted_first - accepted_then) / (drafts - drafts_then)
        usual = self.acceptance if self.usual is None else self.usual
        self.usual = usual + (self.acceptance - usual) * min(1, elapsed / (USUAL_WINDOWS * self._window))

    def should_withdraw(self, now: float, peers: Sequence[Health]) -> bool:
        """After half a window far behind its peers. The best worker never is, nor is the last."""
        reference = _reference([peer for peer in peers if not peer.has_dropped])
        if self.acceptance is None or reference is None or self.acceptance >= COLLAPSED * reference:
            self._behind_since = None
            return False
        if self._behind_since is None:
            self._behind_since = now
        return now - self._behind_since >= self._window / 2

    def reset(self) -> None:
        """Start a new window: what came before a return to service says nothing about what follows."""
        self._samples.clear()
        self.acceptance = self._behind_since = None


def should_return(probed: float | None, peers: Sequence[Health]) -> bool:
    """For a withdrawn worker. `probed` is the acceptance of its latest probe."""
    serving = [peer for peer in peers if not peer.withdrawn]
    if not serving:
        return True
    # Peers that have fallen idle are known by their past.
    reference = _reference(serving)
    if reference is None:
        reference = median([peer.usual for peer in serving if peer.usual is not None] or [0])
    return probed is not None and probed >= RECOVERED * reference


def _reference(peers: Sequence[Health]) -> float | None:
    measured = [peer.acceptance for peer in peers if peer.acceptance is not None and not peer.withdrawn]
    return median(measured) if measured else None
