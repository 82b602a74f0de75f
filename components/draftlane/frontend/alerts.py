"""What an operator should be told about a lane. Pure."""

from collections.abc import Mapping, Sequence

from draftlane.cluster.health import has_dropped_for_all
from draftlane.cluster.messages import WorkerReport

_ACCEPTANCE_DROPPED = "Acceptance is very low on all workers, so none withdraws. Check drafter and traffic."
_ALL_DRAINED = "Every lane of this model has weight 0, so requests are routed by speed. Raise a weight."


def lane_alerts(reports: Mapping[str, Sequence[WorkerReport]]) -> dict[str, str]:
    """Both are keyed by lane address."""
    lanes = [workers[0].lane for workers in reports.values()]
    undrained_models = {lane.model for lane in lanes if lane.weight != 0}
    alerts = {}
    for lane in lanes:
        if has_dropped_for_all([worker.health for worker in reports[lane.address]]):
            alerts[lane.address] = _ACCEPTANCE_DROPPED
        elif lane.model not in undrained_models:
            alerts[lane.address] = _ALL_DRAINED
    return alerts
