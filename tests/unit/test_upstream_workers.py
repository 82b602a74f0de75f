"""What is decided for an upstream worker: its flags, what its card means, and what it is sent."""

import json
import shlex
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.engines.base import EngineRequest, InvalidRequest
from draftlane.engines.dynamo import wire
from draftlane.engines.dynamo.backend import DynamoBackend
from draftlane.engines.dynamo.card import ModelCard
from draftlane.engines.dynamo.choice import StepCounter
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.command_line.speculative_config import parse_speculate
from draftlane.errors import DraftlaneError, UsageError
from draftlane.frontend.request.features import routing_features
from draftlane.frontend.request.fields import SpeculationField
from draftlane.planning.args import EngineArgs
from draftlane.planning.kv_format import Role
from tests.support.launcher import ROOT, Machine

ENDPOINT = ("--endpoint", "dyn://a.b.c")


def card(method=None, **changes):
    data = {"token_budget": {"combined_limit": 99}, "spec_decode": method and {"method": method, "nextn": 3}}
    fields = {"display_name": "m", "model_type": "Chat", "model_input": "Tokens", "kv_cache_block_size": 32}
    return ModelCard.parse(fields | {"runtime_config": {"runtime_data": data}} | changes)


@pytest.fixture
def dry_run(tmp_path):
    def run(flags):
        script = str(ROOT / "launch/agg_spec_decoding.sh")
        return Machine(tmp_path).run(script, "--dry-run", "--hardware", "cuda", *shlex.split(flags))

    return run


def command_with(word, result):
    assert result.returncode == 0, result.stderr
    (words,) = (shlex.split(line) for line in result.stdout.splitlines() if f" {word} " in line)
    return words


def after(flag, words):
    return words[words.index(flag) + 1]


def test_sglangs_ngram_drafter_runs_only_if_all_share_its_memory(dry_run):
    unshared, shared = (
        dry_run(f"--framework sglang --model a/b {flag}") for flag in ("", "--share-memory all")
    )
    assert "--speculative-algorithm" not in command_with("dynamo.sglang", unshared)
    assert "--share-memory all" in unshared.stderr
    theirs = command_with("dynamo.sglang", shared)
    assert (after("--speculative-algorithm", theirs), "--share-memory" in theirs) == ("NGRAM", False)
    for ours in ("--engine dynamo", "frontend"):
        assert after("--share-memory", command_with(ours, shared)) == "all"


def test_each_of_the_pair_gets_its_own_flags(dry_run):
    result = dry_run("--framework sglang --depth 4 --tp-size 2 --lane new --weight 5% --revision v2")
    theirs, ours = command_with("dynamo.sglang", result), command_with("--engine dynamo", result)
    drafter = after("--speculative-draft-model-path", theirs)
    assert after("--speculate", ours) == f"eagle3:{drafter}"
    assert (after("--speculative-algorithm", theirs), after("--speculative-num-steps", theirs)) == (
        "EAGLE3",
        "4",
    )
    assert after("--endpoint", ours) == after("--endpoint", theirs)
    assert after("--revision", ours) == after("--revision", theirs) == "v2"
    assert (after("--tp-size", theirs), after("--lane", ours), after("--weight", ours)) == ("2", "new", "5%")
    assert "--lane" not in theirs
    assert {"--tp-size", "--depth"}.isdisjoint(ours)


def test_tensorrt_llm_gets_its_speculative_config(dry_run):
    words = command_with("dynamo.trtllm", dry_run("--framework TRTLLM --speculate eagle3:org/head --depth 4"))
    config = {"decoding_type": "Eagle3", "max_draft_len": 4, "speculative_model": "org/head"}
    assert config.items() <= json.loads(after("--override-engine-args", words))["speculative_config"].items()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--framework tgi", "use one of vllm, sglang, trtllm"),
        ("--framework sglang --depth auto", "has no governor"),
        ("--framework sglang --speculate suffix", "--speculate is 'suffix'"),
        ("--framework sglang --speculate ngram --share-memory key", "--share-memory all"),
        ("--framework sglang --mix-ngram", "--mix-ngram is for vLLM"),
        ("--framework trtllm --speculate ngram --extra-engine-args a.yaml", "choose the drafter there"),
    ],
)
def test_what_cannot_be_translated_is_refused(dry_run, flags, named):
    result = dry_run(flags)
    assert (result.returncode, named in result.stderr) == (2, True), result.stderr


def test_a_missing_engine_is_named_before_anything_starts(tmp_path):
    with Machine(tmp_path) as machine:
        machine.env["DRAFTLANE_FRAMEWORK_PYTHON"] = sys.executable
        result = machine.run(str(ROOT / "launch/agg_spec_decoding.sh"), "--framework", "sglang")
    assert (result.returncode, result.stdout) == (1, "")
    assert "lacks sglang" in result.stderr


@pytest.mark.parametrize(
    ("flags", "fields", "named"),
    [
        ((), {}, "add --endpoint"),
        (("--endpoint", "http://a:1"), {}, "write it as dyn://"),
        (("--endpoint", "dyn://v3-draftlane-1.worker.generate"), {}, "are our lanes'"),
        ((*ENDPOINT, "--endpoint-timeout", "-1"), {}, "--endpoint-timeout"),
        ((*ENDPOINT, "--max-model-len", "9"), {}, "--max-model-len has no effect"),
        ((*ENDPOINT, "--lora-modules", "a=b"), {}, "--lora-modules has no effect"),
        (ENDPOINT, {"depth": 0}, "--depth has no effect"),
        (ENDPOINT, {"role": Role.DECODE}, "lanes are aggregated"),
    ],
)
def test_a_workers_wrong_flag_is_named(flags, fields, named):
    with pytest.raises(UsageError, match=named):
        DynamoBackend().check(EngineArgs("m", "dynamo", read_flags(flags), **fields))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"worker_type": "prefill"}, "is a prefill worker"),
        ({"model_type": "Embedding"}, "serves Embedding"),
        ({"model_input": "Text"}, "takes Text"),
        ({"runtime_config": {}}, "no context length"),
    ],
)
def test_a_worker_that_cannot_be_a_lane_is_refused(changes, named):
    with pytest.raises(DraftlaneError, match=named):
        card(**changes)


@pytest.mark.parametrize(("theirs", "said"), [(None, "ngram"), ("NGram", "off"), ("NGram", "eagle3:a/b")])
def test_speculate_must_agree_with_the_card(theirs, said):
    with pytest.raises(DraftlaneError, match="--speculate is"):
        card(theirs).speculation(parse_speculate(said))


def test_every_field_that_a_lane_refuses_is_one_that_routing_sees():
    refused = wire.refused_fields(card("Eagle3"), has_reasoning_parser=True)
    payload = dict.fromkeys(refused, 1) | {"thinking": {"budget_tokens": 9}}
    seen = routing_features("m", SpeculationField(), payload, has_prediction=False, tenant=None).fields
    assert refused - seen == {"prediction", "speculation.enabled"}  # These have features of their own.


@pytest.mark.parametrize("option", [{"a_later_option": 1}, {"thinking_token_budget": 0}, {"logprobs": 0}])
def test_the_worker_refuses_what_a_frontend_let_through(option):
    refused = wire.refused_fields(card("Eagle3"), has_reasoning_parser=True)
    with pytest.raises(InvalidRequest, match=next(iter(option))):
        wire.check(EngineRequest("r", [1], {"max_tokens": 1, **option}), refused)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 8), st.lists(st.integers(0, 70)))
def test_each_token_of_a_chunk_is_a_steps_own_or_an_accepted_draft(depth, chunks):
    counter = StepCounter(depth)
    for tokens in chunks:
        counter.record(tokens)
    stats = counter.stats()
    assert stats.steps + stats.accepted == sum(chunks)
    assert stats.accepted <= stats.drafted
