"""Bounds the requests in flight, and the memory that they hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from draftlane.frontend.http.counter import BoundedCounter
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.team import Team

RESERVE = 1.25
"""Teams that are under their share may take a limit this far, so that none is refused for another's flood."""
HELD_PER_BODY_BYTE = 16
"""In bytes, as measured: the body's objects, the rendered prompt, and its tokens as Python's integers."""
HELD_PER_TOKEN = 64
HELD_PER_LOGPROB = 1200
_LEAST_CHARGE = 2**16
"""An answer is charged in such steps, since a counter that processes share takes a lock."""


Shed = Callable[[str, ApiError], None]
"""Refuses a waiting request of that team, if it has one."""


class _Pool:
    def __init__(self, total: BoundedCounter, limit: int, flag: str, problem: str, shed: Shed) -> None:
        self.total, self.limit, self._shed = total, limit, shed
        self._refusal = partial(ApiError.over_limit, 429, f"{problem}. Try again shortly", flag)
        self._held: dict[str, tuple[float, int]] = {}
        """By team: its share, and what it holds in this process."""

    def take(self, team: Team, amount: int, is_urgent: bool = False) -> None:
        if not self.total.add(amount, self.limit):
            may_exceed = is_urgent or self._is_under_its_share(team)
            if not (may_exceed and self.total.add(amount, RESERVE * self.limit + 1)):
                raise self._refusal()
            self._refill_reserve()
        self._note(team, amount)

    def _refill_reserve(self) -> None:
        """At the cost of the team that is furthest over its share."""
        if self._held:
            _, name = max((held / share, name) for name, (share, held) in self._held.items())
            self._shed(name, self._refusal())

    def give_back(self, team: Team, amount: int) -> None:
        self.total.add(-amount)
        self._note(team, -amount)

    def _note(self, team: Team, amount: int) -> None:
        _, held = self._held.pop(team.name, (0, 0))
        if held + amount:
            self._held[team.name] = team.share, held + amount

    def _is_under_its_share(self, team: Team) -> bool:
        _, own = self._held.get(team.name, (0, 0))
        others = [each for name, each in self._held.items() if name != team.name]
        return own * sum(share for share, _ in others) < team.share * sum(held for _, held in others)


class Slot:
    """Is charged for bytes as they arrive, so that announcing a large body takes nothing from others."""

    def __init__(self, memory: _Pool, team: Team) -> None:
        self._memory, self._team = memory, team
        self.held = self._uncharged = 0
        self.is_released = False

    def charge(self, body_bytes: int) -> None:
        self._take(HELD_PER_BODY_BYTE * body_bytes, is_urgent=False)

    def charge_answer(self, tokens: int = 0, logprobs: int = 0) -> None:
        self._uncharged += HELD_PER_TOKEN * tokens + HELD_PER_LOGPROB * logprobs
        if self._uncharged >= _LEAST_CHARGE:
            size, self._uncharged = self._uncharged, 0
            self._take(size, is_urgent=True)

    def _take(self, size: int, is_urgent: bool) -> None:
        if self.is_released:  # The readers of a client that has left may yet see one more message.
            return
        limit = self._memory.limit
        if self.held + size > limit:
            problem = f"The request would hold more than {limit} bytes of the frontend's memory"
            raise ApiError.over_limit(413, problem, "max_held_bytes")
        self._memory.take(self._team, size, is_urgent)
        self.held += size


class ConcurrencyLimiter:
    def __init__(
        self, max_requests: int, max_bytes: int, counter: Callable[[str], BoundedCounter], shed: Shed
    ) -> None:
        """`counter` gives the frontend's counter of that name, which all of its processes share."""
        too_many = f"{max_requests} requests are in flight"
        too_large = f"The requests in flight hold {max_bytes} bytes of the frontend's memory"
        self._requests = _Pool(counter("requests"), max_requests, "max_requests", too_many, shed)
        self._memory = _Pool(counter("bytes"), max_bytes, "max_held_bytes", too_large, shed)

    @property
    def in_flight(self) -> int:
        return self._requests.total.value

    @contextmanager
    def acquire(self, team: Team) -> Iterator[Slot]:
        self._requests.take(team, 1)
        slot = Slot(self._memory, team)
        try:
            yield slot
        finally:
            slot.is_released = True
            self._requests.give_back(team, 1)
            self._memory.give_back(team, slot.held)
