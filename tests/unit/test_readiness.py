"""When a frontend that has just started tells a balancer to send it traffic."""

import pytest

from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.cluster.registry import SILENCE_SECONDS
from draftlane.frontend.readiness import CATCH_UP_SECONDS, Readiness
from draftlane.frontend.registry import LaneRegistry

FIRST, SECOND = (Lane(model=model, name="plain", context_length=100) for model in "ab")


@pytest.fixture
def is_ready():
    """Of one frontend, at a time when the API layer has taken up the lanes given."""
    times = []
    registry = LaneRegistry(lambda: times[-1])
    readiness = Readiness(registry)

    def ask(now, *reachable, reporting=(FIRST, SECOND), connected=True):
        times.append(now)
        for lane in reporting:
            registry.on_report(WorkerReport(worker=lane.model, lane=lane, engine="sim"))
        registry.set_reachable({lane.address for lane in reachable})
        readiness.update(now, connected)
        return readiness.is_ready(now, connected)

    return ask


def test_it_waits_for_every_lane_at_first_and_never_again(is_ready):
    assert not is_ready(0)
    assert not is_ready(1, FIRST)
    assert is_ready(2, FIRST, SECOND)
    assert is_ready(3, FIRST)
    assert not is_ready(4)


def test_silence_counts_only_on_a_bus_that_has_worked_for_a_while(is_ready):
    assert is_ready(0, FIRST, SECOND)
    assert is_ready(100, FIRST, reporting=(), connected=False)
    assert is_ready(99 + SILENCE_SECONDS, FIRST, reporting=())
    assert not is_ready(100 + SILENCE_SECONDS, FIRST, reporting=())


def test_a_lane_that_never_comes_does_not_keep_it_out(is_ready):
    assert not is_ready(100, FIRST)
    assert not is_ready(99 + CATCH_UP_SECONDS, FIRST)
    assert is_ready(100 + CATCH_UP_SECONDS, FIRST)
