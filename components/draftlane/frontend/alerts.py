"""What an operator should be told about a lane. Pure."""

from collections.abc import Mapping, Sequence

from draftlane.cluster.health import has_dropped_for_all
from draftlane.cluster.messages import WorkerReport


def lane_alerts(reports: Mapping[str, Sequence[WorkerReport]]) -> dict[str, str]:
    """Both are keyed by lane address."""
    return {
        address: "Acceptance is very low on all workers, so none withdraws. Check drafter and traffic."
        for address, workers in reports.items()
        if has_dropped_for_all([worker.health for worker in workers])
    }
