"""Where a new default renames a launch's lane, the policy that the release stored follows it."""

import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from draftlane.cli import engine_options, main
from draftlane.engines.base import EngineInfo
from draftlane.engines.sim.backend import SimBackend
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import GIB, Devices, Hardware
from draftlane.planning.kv_format import Connector, describe_kv
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method
from draftlane.worker.former_names import former_names
from draftlane.worker.registration import ModelRegistration, WorkerConfig
from tests.release import observe, released
from tests.release.launches import GPU_CONTEXT, ON_GPUS
from tests.support.api import CHAT, COMPLETIONS, answer, post, user
from tests.support.processes import SMALL_MODEL, Cluster, Process, http, wait_for
from tests.unit.planning import specimens

NAMES = dict(address.split("@") for address in released("gpu_lanes.txt"))
DRAFTERS = [
    specimens.eagle3("yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"),
    specimens.eagle3("nvidia/gpt-oss-120b-Eagle3-v3"),
    specimens.eagle3("lightseekorg/kimi-k2.6-eagle3-mla"),
    specimens.small_model(max_position_embeddings=100_000),
]

_ON_A_SMALL_CARD = """
import dataclasses, runpy
from draftlane.engines.sim.backend import SimBackend
plan = SimBackend.plan
SimBackend.plan = lambda *args: dataclasses.replace(plan(*args), full_context=8192)
runpy.run_module("draftlane", run_name="__main__")
"""


def launched_today(name, version, fitted=GPU_CONTEXT, lane=None):
    """Planned by this checkout. `fitted` is the context that vLLM finds room for."""
    launch = ON_GPUS[name]
    checkpoint = specimens.deepseek() if launch["method"] == "mtp" else specimens.model()
    target = replace(specimens.edited(checkpoint, max_position_embeddings=GPU_CONTEXT), name=launch["model"])
    asked = SpeculativeArgs(Method.DRAFT, "acme/small") if launch["method"] == "draft" else SpeculativeArgs()
    card = Devices(Hardware(launch.get("hardware", "cuda")), 1, 32 * GIB)
    flags = "--kv-transfer-config.kv_role kv_consumer" if "kv" in launch else ""
    context = specimens.chosen(target, asked, DRAFTERS, flags, card).context
    assert context.fits_context
    plan = EngineConfig(
        *(target.name, card.hardware, context.speculation, ""),
        tool_call_parser=launch.get("tool_call_parser"),
        drafter_context=context.drafter_context,
        full_context=context.max_model_len,
        auto_candidates=context.auto_candidates,
    )
    length, kv = fitted, None
    block_size = launch.get("block_size", 16)
    if "block_size" in launch and version != "0.32.0":
        block_size += -block_size % 64  # tests/engine/test_hybrid_blocks.py holds this to vLLM.
    if "kv" in launch:
        facts = launch["kv"] | {"engine": f"vllm {version}", "model": plan.model}
        facts["context_length"] = plan.nominal_context(length)
        kv = describe_kv(
            plan.hardware, plan.speculation, connector=Connector.NIXL, block_size=block_size, **facts
        )
    engine = EngineInfo(
        *(Path(), min(length, plan.drafter_context or length), block_size, 1, 1, version),
        weights="None torch.bfloat16 None",
        target_context_length=length,
        kv=kv,
    )
    return ModelRegistration(plan, WorkerConfig(name, lane=lane), engine)


@pytest.mark.parametrize("fitted", [GPU_CONTEXT, 50_000])
@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
@pytest.mark.parametrize("name", ON_GPUS)
def test_a_launch_keeps_its_name_or_knows_the_one_it_had(name, version, fitted):
    model = launched_today(name, version, fitted)
    has_new_kv = not {"kv", "block_size"}.isdisjoint(ON_GPUS[name])
    if fitted == GPU_CONTEXT and not has_new_kv and model.lane().method == ON_GPUS[name]["method"]:
        assert model.lane().name == NAMES[name]
    else:
        assert model.lane().name != NAMES[name]
        assert NAMES[name] in former_names(model)


@pytest.mark.parametrize("name", ["llama-split", "hybrid-split"])
def test_policy_that_was_set_between_two_upgrades_comes_first(name):
    oldest, before, after = (
        launched_today(name, version, 50_000) for version in ("0.32.0", "0.35.0", "0.36.0")
    )
    stored = [before.lane().name, oldest.lane().name, NAMES[name]]
    assert [each for each in former_names(after) if each in stored] == stored


@pytest.mark.parametrize("name", ["llama", "llama-split", "short-drafter"])
@pytest.mark.parametrize(("before", "after"), [(66_000, 65_000), (65_000, 66_000), (130_000, GPU_CONTEXT)])
def test_policy_follows_when_the_new_vllm_leaves_room_for_another_context(name, before, after):
    former = launched_today(name, "0.35.0", before).lane().name
    assert former in former_names(launched_today(name, "0.36.0", after))


@pytest.mark.parametrize("name", ["llama", "llama-split"])
def test_a_lane_serves_what_fits_under_a_name_that_a_restart_keeps(name):
    lanes = [launched_today(name, "0.36.0", fitted).lane() for fitted in (130_000, 129_488, 65_536)]
    assert [lane.context_length for lane in lanes] == [130_000, 129_488, 65_536]
    assert len({(lane.name, lane.kv) for lane in lanes}) == 1


def test_a_lane_offers_the_context_that_all_its_workers_have():
    def context():
        return [
            each["max_model_len"] for each in json.loads(http("GET", f"{front.url}/v1/models")[2])["data"]
        ]

    def start(length):
        command = (sys.executable, "-c", _ON_A_SMALL_CARD, "worker", SMALL_MODEL, "--engine", "sim")
        flags = ("--served-model-name", "m", "--max-model-len", length)
        return cluster.enter_context(Process(*command, *flags, env=cluster.env))

    tokens = itertools.count(100)

    def both_have_answered():
        answer(front, COMPLETIONS, model="m", prompt=[next(tokens)] * 6990, max_tokens=1)
        return all(worker["generated_tokens"] for worker in front.workers())

    with Cluster() as cluster:
        front = cluster.frontend()
        smaller, _ = start(7000), start(7500)
        cluster.wait_for_workers(front, 2)
        assert (len(front.lanes()), context()) == (1, [7000])
        wait_for(both_have_answered, "both workers to answer")

        assert smaller.stop() == 0
        wait_for(lambda: context() == [7500], "the longer context")
        wait_for(
            lambda: post(front, COMPLETIONS, model="m", prompt=[100] * 7490, max_tokens=1)[0] == 200,
            "its use",
        )
        open_ended = answer(front, CHAT, model="m", messages=user("word " * 7400), ignore_eos=True)
        assert open_ended["usage"]["total_tokens"] == 7500


@pytest.mark.parametrize(
    ("flags", "in_0_2"),
    [
        (["--tool-call-parser", "llama4_pythonic"], "ngram-c5b2"),
        (["--hf-overrides", '{"rope_theta": 1}'], "ngram-47a6"),
        (["--tokenizer-mode", "slow", "--tool-call-parser", "llama4_pythonic"], "ngram-c5b2"),
    ],
)
def test_a_lane_that_is_told_apart_since_0_3_knows_the_name_that_it_shared(flags, in_0_2):
    plan = SimBackend().plan(engine_options.engine_args(*main.parse(["worker", "org/m", *flags])))
    model = ModelRegistration(plan, WorkerConfig("m"), EngineInfo(Path(), 8192, 16, 1, 1, "0.36.0"))
    assert former_names(model) == [in_0_2]


def test_a_drafter_that_the_operator_chose_does_not_take_the_policy_of_the_one_that_auto_had():
    model = launched_today("oss", "0.36.0")
    assert NAMES["oss"] not in former_names(replace(model, plan=replace(model.plan, auto_candidates=())))


def test_a_named_canary_does_not_take_the_policy_of_the_lane_beside_it():
    assert former_names(launched_today("llama-split", "0.35.0", lane="canary")) == []


def test_a_drained_lane_stays_drained_under_its_new_name():
    ((former_key, record),) = released("policy.json").items()
    drained = record | {"weight": 0}
    flags = ("--engine", "sim", "--served-model-name", "ngram", "--max-model-len", 4096, "--weight", "5%")
    with Cluster() as cluster:
        observe.store_policy(cluster, {former_key: drained})
        command = (sys.executable, "-c", _ON_A_SMALL_CARD, "worker", SMALL_MODEL, *flags)
        with Process(*command, env=cluster.env) as worker:
            wait_for(lambda: worker.worker_id and "Policy: depth 3, ceiling 5" in worker.log, "the policy")
            assert "--weight 5% is ignored" in worker.log
        assert list(observe.stored_policy(cluster).values()) == [drained, drained]
