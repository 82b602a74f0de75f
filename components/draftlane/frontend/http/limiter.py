"""Bounds the requests in flight, and the memory that their bodies hold."""

from collections.abc import Iterator
from contextlib import contextmanager

from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import BODIES_HELD, Limits

_LEAST_BUDGET = 2**28


class ConcurrencyLimiter:
    def __init__(self, limits: Limits) -> None:
        self.requests = 0
        self._limits = limits
        self.bytes_left = max(BODIES_HELD * limits.max_body_bytes, _LEAST_BUDGET)

    @contextmanager
    def place(self) -> Iterator["Slot"]:
        if self.requests >= self._limits.max_requests:
            problem = f"{self.requests} requests are in flight. Try again shortly"
            raise ApiError.over_limit(429, problem, "max_requests")
        self.requests += 1
        place = Slot(self)
        try:
            yield place
        finally:
            self.requests -= 1
            self.bytes_left += place.held


class Slot:
    """Is charged for bytes as they arrive, so that announcing a large body takes nothing from others."""

    def __init__(self, gate: ConcurrencyLimiter) -> None:
        self._gate = gate
        self.held = 0

    def hold(self, size: int) -> None:
        if size > self._gate.bytes_left:
            problem = f"The requests in flight hold {BODIES_HELD} times the largest body. Try again shortly"
            raise ApiError.over_limit(429, problem, "max_body_bytes")
        self._gate.bytes_left -= size
        self.held += size
