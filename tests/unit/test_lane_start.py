"""What a worker decides before it joins a lane: the lane's name, its first policy, and how it differs."""

import re
import shlex
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from draftlane.cli import engine_options, main
from draftlane.cluster.dynamo import parsers
from draftlane.cluster.lane_identity import check_lane_name
from draftlane.cluster.messages import Lane, WorkerReport
from draftlane.cluster.policy import LanePolicy, MemoryPolicyStore
from draftlane.engines.base import EngineInfo
from draftlane.engines.sim.backend import SimBackend
from draftlane.engines.vllm.command_line import parser_names
from draftlane.errors import DraftlaneError, UsageError
from draftlane.frontend.registry import LaneRegistry
from draftlane.planning.checkpoints.digest import checkpoint_digest
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import Hardware
from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.methods import Method, Speculation
from draftlane.worker.peers import check_against_peers
from draftlane.worker.policy_follower import PolicyFollower
from draftlane.worker.registration import ModelRegistration, WorkerConfig

EAGLE3 = Speculation(Method.EAGLE3, "org/drafter", 8, 4)
PLAN = EngineConfig("org/target", Hardware.CUDA, EAGLE3, why="")
INFO = EngineInfo(Path(), context_length=8192, block_size=16, kv_blocks=1, max_batch_size=1, version="0.32.0")
MODEL = ModelRegistration(PLAN, WorkerConfig("m"), INFO, drafter_digest="aaaa")


def report_of(model):
    described = {"identity": model.identity.describe(), "settings": model.settings()}
    return WorkerReport(worker="w", engine="vllm", lane=model.lane(), **described)


def lane(name):
    return Lane(model="m", name=name, context_length=1)


@pytest.mark.parametrize("name", ["", "a b", "a@b", "a/b", "-a", "é", "a\n", "a" * 64, "plain", "eagle3"])
def test_a_name_that_cannot_be_a_lanes_is_refused(name):
    with pytest.raises(UsageError, match="--lane"):
        check_lane_name(name)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"engine": replace(INFO, version="0.35.0")}, "engine version: 0.35.0 here, 0.32.0 in the lane"),
        ({"drafter_digest": "bbbb"}, "drafter files: bbbb here, aaaa in the lane"),
        ({"plan": replace(PLAN, depth=2)}, "--depth: 2 here, auto in the lane"),
        ({"plan": replace(PLAN, speculation=replace(EAGLE3, max_depth=3))}, "--max-depth: 3 here, 8"),
        ({"plan": replace(PLAN, speculation=replace(EAGLE3, options={"a": 1}))}, 'options: {"a": 1} here'),
    ],
)
def test_a_difference_keeps_the_lanes_name_and_gets_a_warning(changes, named, caplog):
    newcomer = replace(MODEL, **changes)
    assert newcomer.lane().name == MODEL.lane().name
    check_against_peers(newcomer, [report_of(MODEL)])
    assert named in caplog.text


def started_with(flags):
    plan = SimBackend().plan(
        engine_options.engine_args(*main.parse(["worker", "org/m", *shlex.split(flags)]))
    )
    return ModelRegistration(plan, WorkerConfig("m"), INFO)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--tool-call-parser pythonic", "--tool-call-parser llama4_pythonic"),
        ("", "--hf-overrides.rope_theta 1"),
        ("--hf-overrides.rope_theta 2", "--hf-overrides.rope_theta 1"),
        ("", "--tokenizer org/other"),
        ("", "--tokenizer-mode mistral"),
    ],
)
def test_workers_that_read_or_write_other_text_form_other_lanes(one, other):
    assert started_with(one).lane().name != started_with(other).lane().name


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--tool-call-parser qwen3_xml", "--tool-call-parser qwen3_coder"),
        ("""--hf_overrides '{"b": 2,"a":1}'""", "--hf-overrides.a 1 --hf-overrides.b=2"),
        ("", "--tokenizer-mode auto --hf-overrides {} --no-interleave-mm-strings"),
    ],
)
def test_other_spellings_share_a_lane_without_a_warning(one, other, caplog):
    assert started_with(one).lane().name == started_with(other).lane().name
    check_against_peers(started_with(one), [report_of(started_with(other))])
    assert not caplog.text


@pytest.mark.skipif(find_spec("vllm") is None, reason="it reads the source of vLLM")
def test_parsers_that_share_a_lanes_name_are_one_class_in_vllm():
    source = (Path(find_spec("vllm").origin).with_name("tool_parsers") / "__init__.py").read_text()
    classes = dict(re.findall(r'"([\w-]+)": \(.*\s+"\w+",.*\s+"(\w+)"', source))
    assert len(classes) > 40
    for name, parser in classes.items():
        assert classes[parser_names.tool_call_parser(parsers.tool_call_parser(name, classes))] == parser, name


@pytest.mark.parametrize(
    "flags", ["--override-generation-config.temperature 0", "--max-logprobs 5", "--max-log-len 9"]
)
def test_a_lane_whose_workers_differ_gets_a_warning_and_does_not_change_with_each_report(flags, caplog):
    first, second = started_with(""), started_with(flags)
    check_against_peers(second, [report_of(first)])
    assert re.split("[. ]", flags)[0] in caplog.text

    registry, seen = LaneRegistry(lambda: 0), []
    for worker, model in [("a", first), ("b", second)] * 2:
        registry.on_report(report_of(model).model_copy(update={"worker": worker}))
        seen += registry.known_lanes()
    assert seen == [first.lane()] * 4


def test_what_a_worker_does_not_report_is_no_difference(caplog):
    check_against_peers(MODEL, [WorkerReport(worker="w", engine="vllm", lane=MODEL.lane()), report_of(MODEL)])
    assert not caplog.text


def test_a_named_lane_takes_only_workers_that_can_stand_in_for_each_other():
    canary = replace(MODEL, config=WorkerConfig("m", lane="canary"))
    with pytest.raises(DraftlaneError, match=r"lane canary \(method: none here, eagle3 in the lane"):
        check_against_peers(replace(canary, plan=replace(PLAN, speculation=None)), [report_of(canary)])


@pytest.mark.parametrize(
    ("stored", "is_running", "weight", "is_ignored"),
    [
        ({}, False, 0.05, False),
        ({}, True, None, True),
        ({"new": LanePolicy(weight=0.05)}, True, 0.05, False),
        ({"new": LanePolicy(depth=2)}, False, None, True),
        ({"old": LanePolicy(weight=0)}, False, 0, True),
        ({"old": LanePolicy(weight=0)}, True, None, True),
        ({"old": LanePolicy(weight=0), "new": LanePolicy(weight=0.5)}, False, 0.5, True),
    ],
)
async def test_only_a_lanes_first_worker_gives_it_a_policy(stored, is_running, weight, is_ignored, caplog):
    store = MemoryPolicyStore()
    for name, policy in stored.items():
        await store.update(lane(name), lambda _, policy=policy: policy)
    follower = PolicyFollower(store, lane("new"), None, DepthPolicy())
    await (follower.join_lane(0.05) if is_running else follower.start_lane(0.05, stored.get("old")))
    assert follower.weight == (await store.get(lane("new"))).weight == weight
    assert ("--weight 5% is ignored" in caplog.text) == is_ignored


def test_a_drafters_digest_is_of_what_an_engine_loads(tmp_path):
    def digest_after(name, content):
        (tmp_path / name).write_text(content)
        return checkpoint_digest(str(tmp_path), None)

    digests = [digest_after("config.json", "{}"), digest_after("model.safetensors", "a")]
    for name in ("README.md", "training.json", "optimizer.pt", "._model.safetensors"):
        assert digest_after(name, "x") == digests[-1]
    digests += [digest_after("model.safetensors", "b"), digest_after("config.json", "{ }")]
    assert len(set(digests)) == 4
    assert checkpoint_digest("no/such/folder", None) is checkpoint_digest("org/absent", None) is None
