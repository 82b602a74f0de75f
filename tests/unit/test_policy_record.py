from pathlib import Path

import pytest

from draftlane.cluster.policy import LanePolicy, parse_record
from draftlane.engines.base import EngineInfo
from draftlane.errors import DraftlaneError
from draftlane.frontend.admin.policy import PolicyChange
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import Hardware
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.methods import Method, Speculation
from draftlane.worker.registration import ModelRegistration, WorkerConfig


def test_format_1_opens():
    record = b'{"version":1,"depth":3,"auto":false,"max_depth":6}'
    assert parse_record(record, "key").over(DepthPolicy()) == DepthPolicy(depth=3, max_depth=6)


def test_lane_names_are_stable_because_policy_is_stored_under_them():
    plan = EngineConfig("org/target", Hardware.CPU, Speculation(Method.EAGLE3, "org/drafter", 8, 4), why="")
    engine = EngineInfo(Path(), context_length=8192, block_size=16, kv_blocks=1, max_batch_size=1)
    assert ModelRegistration(plan, WorkerConfig("m"), engine).lane().address == "m@eagle3-6408"


@pytest.mark.parametrize(
    ("record", "advice"),
    [(b"{", "Delete it"), (b'{"depth":-1}', "depth"), (b'{"version":2}', "Upgrade")],
)
def test_a_record_that_cannot_be_read_is_named(record, advice):
    with pytest.raises(DraftlaneError, match=f"the-key.*{advice}"):
        parse_record(record, "the-key")


@pytest.mark.parametrize(
    ("change", "in_force"),
    [
        ({"depth": 0}, DepthPolicy(0, 6)),
        ({"depth": "auto"}, DepthPolicy(None, 6)),
        ({"max_depth": 4}, DepthPolicy(3, 4)),
        ({"depth": None, "max_depth": None}, DepthPolicy(2, None)),
    ],
)
def test_a_change_touches_only_what_it_names(change, in_force):
    changed = PolicyChange(**change).applied_to(LanePolicy(depth=3, max_depth=6, from_a_later_release=1))
    assert changed.over(launched=DepthPolicy(depth=2)) == in_force
    assert changed.model_dump()["from_a_later_release"] == 1
