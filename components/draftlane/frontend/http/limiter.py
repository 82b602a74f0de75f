"""Bounds the requests in flight, and the memory that their bodies hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import BODIES_HELD, Limits

_MIN_BUDGET_BYTES = 2**28


class ByteBudget:
    def __init__(self, size: int) -> None:
        self._left = size

    def take(self, size: int) -> None:
        if size > self._left:
            problem = f"The requests in flight hold {BODIES_HELD} times the largest body. Try again shortly"
            raise ApiError.over_limit(429, problem, "max_body_bytes")
        self._left -= size

    def give_back(self, size: int) -> None:
        self._left += size


class Slot:
    """Is charged for bytes as they arrive, so that announcing a large body takes nothing from others."""

    def __init__(self, budget: ByteBudget) -> None:
        self._budget = budget
        self._held = 0

    def charge(self, size: int) -> None:
        self._budget.take(size)
        self._held += size

    def release(self) -> None:
        self._budget.give_back(self._held)
        self._held = 0


class ConcurrencyLimiter:
    def __init__(self, limits: Limits) -> None:
        self.in_flight = 0
        self._max_requests = limits.max_requests
        self._budget = ByteBudget(max(BODIES_HELD * limits.max_body_bytes, _MIN_BUDGET_BYTES))

    @contextmanager
    def acquire(self) -> Iterator[Slot]:
        if self.in_flight >= self._max_requests:
            problem = f"{self.in_flight} requests are in flight. Try again shortly"
            raise ApiError.over_limit(429, problem, "max_requests")
        self.in_flight += 1
        slot = Slot(self._budget)
        try:
            yield slot
        finally:
            self.in_flight -= 1
            slot.release()
