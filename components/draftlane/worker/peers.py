"""Finds the workers that already run in the lane that this one joins, and compares it with them."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping, Sequence

from draftlane.cluster.connection import Cluster
from draftlane.cluster.dynamo.discovery import model_cards
from draftlane.cluster.messages import REPORT_SECONDS, Lane, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS, WorkerRegistry
from draftlane.errors import DraftlaneError
from draftlane.worker.registration import ModelRegistration

log = logging.getLogger(__name__)


async def find_peers(cluster: Cluster, lane: Lane) -> list[WorkerReport]:
    """The latest report of each. etcd says whom to wait for, and one that stays silent is dead."""
    if cluster.etcd is None:
        return []
    registered = {
        card["instance_id"] for card in await model_cards(cluster.etcd, f"{lane.namespace}/worker/")
    }
    if not registered:
        return []
    peers: WorkerRegistry[WorkerReport] = WorkerRegistry()
    deadline = time.monotonic() + SILENCE_SECONDS

    def on_report(data: bytes) -> None:
        if registered:
            report = WorkerReport.model_validate_json(data)
            peers.on_report(report, time.monotonic())
            registered.discard(report.lease)

    await cluster.bus.subscribe(lane.subject, on_report)
    while registered and time.monotonic() < deadline:
        await asyncio.sleep(REPORT_SECONDS / 5)
    registered.clear()  # The bus has no way to unsubscribe.
    return peers.reported_since(0)


def check_against_peers(model: ModelRegistration, peers: Sequence[WorkerReport]) -> None:
    """Raises if this worker cannot stand in for its peers, and warns if it merely differs from them."""
    lane = model.lane()
    conflicts = differences(model.identity.describe(), [peer.identity for peer in peers])
    if conflicts:
        raise DraftlaneError(
            f"This worker cannot stand in for those that run in lane {lane.name} ({'; '.join(conflicts)}). "
            "Give it a lane of its own with --lane NAME, or stop them first."
        )
    mismatches = differences(model.settings(), [peer.settings for peer in peers])
    if mismatches:
        log.warning(
            "This worker differs from those that run in lane %s (%s), and joins them as an equal. "
            "To try it as a canary, give it a lane of its own with --lane NAME.",
            lane.name,
            "; ".join(mismatches),
        )


def differences(ours: Mapping[str, str], peers: Iterable[Mapping[str, str]]) -> list[str]:
    """A value that is missing or empty is not known, and so is no difference."""
    peers = list(peers)
    found = []
    for name, value in ours.items():
        others = sorted({peer.get(name, "") for peer in peers} - {"", value})
        if value and others:
            found.append(f"{name}: {value} here, {' and '.join(others)} in the lane")
    return found
