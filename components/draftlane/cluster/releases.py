"""Which releases of Draftlane run in a cluster.

A release whose messages differ from the last one's gets another `NAMESPACE_PREFIX`. Its components then form
a fleet of their own, which shares only the stored policy with the earlier one. The later release says so.
"""

import asyncio
import logging
import socket
import time

from draftlane import __version__
from draftlane.cluster.bus import Bus
from draftlane.cluster.dynamo.discovery import instances
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.messages import COMPONENTS, Announcement
from draftlane.cluster.registry import SILENCE_SECONDS
from draftlane.cluster.status import ComponentStatus

log = logging.getLogger(__name__)

_ANNOUNCE_SECONDS = 1
_EARLIER_REPORTS = ("draftlane.reports.*", "draftlane.prefill")
_EARLIER_REGISTRATIONS = "draftlane/cluster/lease/"
_APART = (
    f"They cannot serve with those of release {__version__}: a frontend uses only its own release's workers. "
    "CHANGELOG.md says how to upgrade without downtime."
)


async def announce(bus: Bus, role: str) -> None:
    """For a frontend or a router, until it is cancelled. A worker's version is in its reports."""
    announcement = Announcement(role=role, host=socket.gethostname(), version=__version__)
    while True:
        await bus.publish(COMPONENTS, announcement.encode())
        await asyncio.sleep(_ANNOUNCE_SECONDS)


async def warn_of_earlier_release(etcd: Etcd) -> None:
    """For a worker, to which such a frontend would silently send nothing."""
    if await instances(etcd, _EARLIER_REGISTRATIONS):
        log.warning("This cluster has frontends or workers of Draftlane 0.2.0 or earlier. %s", _APART)


class Roster:
    """The frontends and routers that a frontend has heard from, and any workers of an earlier release."""

    def __init__(self) -> None:
        self._heard_at: dict[Announcement, float] = {}
        self._earlier_until = 0.0

    async def listen(self, bus: Bus) -> None:
        await bus.subscribe(COMPONENTS, self._on_announcement)
        for subject in _EARLIER_REPORTS:
            await bus.subscribe(subject, self._on_earlier_report)

    def components(self) -> list[ComponentStatus]:
        since = time.monotonic() - SILENCE_SECONDS
        live = (each for each, heard_at in self._heard_at.items() if heard_at > since)
        return sorted(ComponentStatus(each.role, each.host, each.version) for each in live)

    def alerts(self) -> list[str]:
        if time.monotonic() < self._earlier_until:
            return [f"This cluster has workers of Draftlane 0.2.0 or earlier. {_APART}"]
        return []

    def _on_announcement(self, data: bytes) -> None:
        self._heard_at[Announcement.model_validate_json(data)] = time.monotonic()

    def _on_earlier_report(self, _: bytes) -> None:
        is_news = not self.alerts()
        self._earlier_until = time.monotonic() + SILENCE_SECONDS
        if is_news:
            log.warning("%s", *self.alerts())
