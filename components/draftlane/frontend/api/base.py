"""What the rest of the frontend needs from an API layer."""

from collections.abc import Collection
from typing import Protocol

from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.http.limiter import Slot


class InferenceApi(Protocol):
    paths: Collection[str]
    """Its routes, which all take POST."""

    async def handle(self, exchange: Exchange, slot: Slot) -> None:
        """Charges the request's body to `slot`. Raises `ApiError`."""

    async def reachable_lanes(self) -> set[str]:
        """The addresses of the lanes to which it can send a request now."""

    async def metrics(self) -> bytes:
        """Its own, in Prometheus's text format."""
