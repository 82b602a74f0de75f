"""When a frontend that has just started tells a balancer to send it traffic."""

from types import SimpleNamespace

import pytest

from draftlane.cluster.messages import EngineStats, Lane, WorkerReport
from draftlane.frontend import directory as module

FIRST, SECOND = (Lane(model=model, name="plain", context_length=100) for model in "ab")


@pytest.fixture
def is_ready(monkeypatch):
    """Of one frontend, at a time when both lanes report and the pipeline has taken up those given."""
    directory = module.Directory(SimpleNamespace(connected=True), pipeline=None)

    def ask(now, *taken_up):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now))
        for lane in (FIRST, SECOND):
            sent = WorkerReport(
                worker=lane.model, lane=lane, engine="sim", stats=EngineStats(), max_batch_size=8
            )
            directory._hear(sent.model_dump_json().encode())
        directory._update({lane.address for lane in taken_up})
        return directory.is_ready()

    return ask


def test_it_waits_for_every_lane_at_first_and_never_again(is_ready):
    assert not is_ready(0)
    assert not is_ready(1, FIRST)
    assert is_ready(2, FIRST, SECOND)
    assert is_ready(3, FIRST)
    assert not is_ready(4)


def test_a_lane_that_never_comes_does_not_keep_it_out(is_ready):
    assert not is_ready(100, FIRST)
    assert not is_ready(99 + module.CATCH_UP_SECONDS, FIRST)
    assert is_ready(100 + module.CATCH_UP_SECONDS, FIRST)
