"""The verdicts of `draftlane selftest`, its report, and what it does before it starts a server."""

import json
from dataclasses import replace

import pytest

from draftlane.cluster.status import EngineSetup
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.finding import error
from draftlane.planning.hardware import GIB, Hardware
from draftlane.speculation.methods import Method
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.compare import Answer, Outcome, Token
from draftlane.tuning.selftest.machine import Machine
from draftlane.tuning.selftest.redaction import Redactor
from draftlane.tuning.selftest.verdicts import acceptance, engine, machine, output, speed, transfer
from draftlane.tuning.verdict import Difference, Round
from tests.support.processes import draftlane, free_port

H100 = Machine(
    hardware=Hardware.CUDA,
    chip="H100",
    count=1,
    memory_bytes=80 * GIB,
    free_bytes=79 * GIB,
    compute_capability=9.0,
    driver="580.65.06",
    torch_cuda="13.0",
)
MI300X = Machine(hardware=Hardware.MI300X, chip="MI300X", count=8, driver="6.14", torch_hip="7.2")
CPU = Machine(hardware=Hardware.CPU, chip="EPYC")
PLAN = PreflightResult(EngineConfig("m", Hardware.CUDA, None, "Why."), weight_bytes_per_device=16 * GIB)
SETUP = EngineSetup("cuda", "V2", True, ["FLASH_ATTN"], ["FLASH_ATTN"], "FULL", "FULL", 292, 16)
TRANSFERRED = Answer("", (), prompt_tokens=1000, transferred_tokens=999)


def round_at(depth, accepted=50, drafted=100, outcome=None):
    differences = (Difference("line 1", outcome, 3, None, "a", "b"),) if outcome else ()
    return Round(depth, 1, 4, 100, drafted, accepted, differences)


def stats(accepted, drafted=400):
    return SpecDecodeStats(steps=100, drafted=drafted, accepted_at=(accepted,))


def speeds(auto, plain=(100, 100, 100), pinned=(150, 150, 150), timed=0.9):
    return [speed.Speeds(8, plain, auto, {0: (90, 90, 90), 4: pinned}, timed)]


def answer_of(text, tokens):
    return Answer(text, (Token(1, 0.0, {}),) * tokens)


VERDICTS = [
    (machine.chip(H100), "pass", "1 x H100"),
    (machine.chip(CPU), "pass", "no GPU"),
    (machine.chip(replace(H100, compute_capability=7.0)), "fail", "7.5"),
    (machine.chip(replace(H100, is_present=False)), "fail", "No cuda GPU"),
    (machine.chip(replace(CPU, unused_gpu=Hardware.CUDA)), "fail", "CPU build"),
    (machine.chip(replace(CPU, torch_cuda="13.0")), "fail", "none is visible"),
    (machine.driver(H100), "pass", "CUDA 13.0"),
    (machine.driver(replace(H100, driver="550.54")), "fail", "needs 580"),
    (machine.driver(replace(H100, driver="550.54", torch_cuda="12.9")), "pass", "CUDA 12.9"),
    (machine.driver(replace(H100, driver="550.54", has_forward_compatibility=True)), "pass", "550.54"),
    (machine.driver(MI300X), "pass", "ROCm 7.2"),
    (machine.driver(replace(MI300X, torch_hip=None, torch_cuda="13.0")), "fail", "not built for ROCm"),
    (machine.driver(replace(MI300X, can_open_device=False)), "fail", "/dev/kfd"),
    (machine.plan(replace(PLAN, findings=[error("fc", "is wrong", "mend it")])), "fail", "fc: is wrong"),
    (machine.memory(H100, PLAN, 0.92), "pass", "16.0 GiB of 80.0 GiB"),
    (machine.memory(replace(H100, free_bytes=40 * GIB), PLAN, 0.92), "fail", "only 40.0 GiB is free"),
    (machine.memory(H100, PLAN, 0.1), "fail", "may use 8.0 GiB"),
    (machine.memory(MI300X, PLAN, 0.92), "skipped", "not known"),
    (engine.runner(SETUP, "V2"), "pass", "V2"),
    (engine.runner(replace(SETUP, runner="V1"), "V2"), "fail", "checked for V2"),
    (
        engine.backends(replace(SETUP, attention=["ROCM_ATTN"], drafter_attention=["ROCM_ATTN"])),
        "pass",
        "drafter ROCM_ATTN.",
    ),
    (engine.backends(replace(SETUP, attention=["ROCM_ATTN"])), "pass", "costs the target its native kernel"),
    (engine.graphs(SETUP), "pass", "292 graphs"),
    (engine.graphs(replace(SETUP, graphs=0)), "fail", "No graph"),
    (engine.graphs(replace(SETUP, graph_mode="PIECEWISE")), "pass", "ruled out FULL"),
    (engine.graphs(replace(SETUP, planned_graph_mode="NONE")), "skipped", "eagerly"),
    (output.equality([round_at("7"), round_at("0", 0, 0)]), "pass", "all 8 answers"),
    (output.equality([round_at("7", outcome=Outcome.ROUNDING)]), "pass", "1 of 4 answers part"),
    (output.equality([round_at("7"), round_at("1", outcome=Outcome.CORRUPTION)]), "fail", "depth 1, token 4"),
    (output.equality([round_at("7"), round_at("0")]), "fail", "At depth 0"),
    (output.equality([round_at("7", accepted=0)]), "skipped", "no draft was accepted"),
    (output.mixed([round_at("7")], 30), "pass", "30 accepted tokens"),
    (output.mixed([round_at("7")], 0), "skipped", "no n-gram draft"),
    (output.mixed([round_at("7", outcome=Outcome.CORRUPTION)], 30), "fail", "1 of 4 answers leave"),
    (output.schema([round_at("7")], [answer_of('{"a": 1}', 5), answer_of("{", 9)], ["a"], 9), "pass", "all"),
    (output.schema([round_at("7")], [answer_of('{"b": 1}', 5)], ["a"], 9), "fail", "breaks the schema"),
    (output.prefix(976, 992, 16), "pass", "976"),
    (output.prefix(0, 992, 16), "fail", "hit 0"),
    (output.prefix(0, 0, 16), "skipped", "off"),
    (acceptance.in_batches({1: stats(80), 16: stats(70)}, Method.EAGLE3), "pass", "1.7 in a batch of 16"),
    (acceptance.in_batches({1: stats(80), 16: stats(5)}, Method.EAGLE3), "fail", "attention_backend"),
    (acceptance.in_batches({1: stats(80), 16: stats(0, 0)}, Method.NGRAM), "fail", "1.0 in a batch"),
    (acceptance.in_batches({1: stats(0), 16: stats(0)}, Method.EAGLE3), "fail", "None of 400"),
    (acceptance.in_batches({1: stats(0), 16: stats(0)}, Method.NGRAM), "skipped", "Only 0"),
    (acceptance.after_depth_0(stats(80), stats(60), stats(80)), "pass", "15% in requests"),
    (acceptance.after_depth_0(stats(80), stats(10), stats(80)), "fail", "2% in requests"),
    (acceptance.after_depth_0(stats(80), stats(0, 0), stats(10)), "fail", "too soon"),
    (speed.speed(speeds((140, 145, 150))), "pass", "1.45x no drafter and 0.97x the best pin (4), with 90%"),
    (speed.speed(speeds((110, 115, 120))), "fail", "loses to the best pin (4)"),
    (speed.speed(speeds((70, 70, 70), pinned=(70, 70, 70))), "fail", "loses to no drafter"),
    (speed.speed(speeds((100, 110, 150))), "skipped", "vary too much"),
    (speed.speed(speeds((150, 150, 150), timed=0.004)), "fail", "too few steps"),
    (transfer.transfer([round_at("7")], [TRANSFERRED], round_at("7")), "pass", "1,000 tokens"),
    (
        transfer.transfer([round_at("7")], [replace(TRANSFERRED, transferred_tokens=0)], None),
        "fail",
        "Only 0",
    ),
    (transfer.transfer([round_at("0", outcome=Outcome.CORRUPTION)], [TRANSFERRED], None), "fail", "rounding"),
    (transfer.transfer([round_at("7", 10)], [TRANSFERRED], round_at("7")), "fail", "50% to 10%"),
    (transfer.released({"prefill": 0.0, "decode": 0.0}, "that"), "pass", "freed"),
    (transfer.released({"prefill": 0.02, "decode": 0.0}, "that"), "fail", "prefill worker holds 2.00%"),
]


@pytest.mark.parametrize(("result", "status", "words"), VERDICTS, ids=[case[2] for case in VERDICTS])
def test_verdicts(result, status, words):
    assert result.status == status and words in result.reason


def test_no_secret_gets_into_a_report():
    flags = ["--dtype", "half", "-tp", "2", "--enforce-eager", "--hf-token=s3cret-1", "--api-key", "4242"]
    flags += ["--model-loader-extra-config", '{"access": "s3cret-of-the-store"}', "--x.password", "s3cret-2"]
    flags += ["--speculate", "eagle3:https://me:s3cret-3@host/d?signature=s3cret-4"]
    env = {"HF_TOKEN": "s3cret-5", "DRAFTLANE_API_KEY": "s3cret-6\ns3cret-7", "HOME": "/home/s3cret-user"}
    redactor = Redactor(read_flags(flags), env, ["s3cret-8"])

    reasons = [f"refused s3cret-{end}" for end in ("1", "2", "5", "7", "8", "of-the-store")]
    reasons += ["nats://s3cret-9@host", "/home/s3cret-user/m", "hf_s3cret" + "a" * 30]
    shown = json.dumps([redactor.flags(), redactor.everywhere({"reasons": reasons})])
    assert "s3cret" not in shown and "4242" not in shown
    assert redactor.flags()[:5] == flags[:5]


def test_an_old_driver_fails_before_the_model_is_looked_for(tmp_path):
    answers = {"memory": "81559", "name": "NVIDIA H100", "driver_version": "550.54.15", "compute_cap": "9.0"}
    cases = "".join(f"*={field}*) echo {value};; " for field, value in answers.items())
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f'#!/bin/sh\ncase "$1" in {cases}esac\n')
    tool.chmod(0o755)

    run = draftlane("selftest", "--max-model-len", 4096, "--hardware", "cuda", env={"PATH": str(tmp_path)})

    assert run.returncode == 1
    lines = run.stdout.splitlines()
    assert lines[0] == "Qwen/Qwen3-8B"
    assert lines[2].startswith("pass     chip       1 x NVIDIA H100")
    assert lines[3].startswith("fail     driver     The driver is 550.54.15, and CUDA 13 needs 580")
    assert lines[-1].startswith("1 passed, 1 failed, 17 skipped")


def test_a_cluster_that_does_not_answer_is_a_failure_without_its_credentials():
    url = f"http://me:s3cret@127.0.0.1:{free_port()}"
    run = draftlane("selftest", "--url", url, "--json", env={"DRAFTLANE_API_KEY": "s3cret-key"})
    report = json.loads(run.stdout)
    assert (run.returncode, report["result"]) == (1, "fail")
    assert "s3cret" not in run.stdout + run.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--skip chip", "is not one of greedy"),
        ("--role decode", "--role is not needed"),
        ("--connector nixl --url 127.0.0.1:1", "drop one"),
        ("--url 127.0.0.1:1 --dtype half", "Name its MODEL"),
    ],
)
def test_a_wrong_call_is_refused(flags, message):
    run = draftlane("selftest", *flags.split())
    assert run.returncode == 2 and message in run.stderr
