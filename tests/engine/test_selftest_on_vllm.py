"""`draftlane selftest` against real engines, one of them broken on purpose."""

import json
from pathlib import Path

import pytest

from tests.support import runner_v2
from tests.support.checkpoints import write_pair
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Process

ROOT = Path(__file__).parents[2]


def selftest(*flags, env):
    """The exit status, the checks by name, and all that was printed."""
    with Process(*DRAFTLANE, "selftest", *flags, "--json", env=env, cold=False) as run:
        status = run.popen.wait(1800)
        report, _ = json.JSONDecoder().raw_decode(run.log, run.log.rindex("\n{\n") + 1)
        return status, {check["name"]: check for check in report["checks"]}, run.log


def selftest_tiny_pair(tmp_path, *flags, env):
    pair = write_pair("eagle3", tmp_path)
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Hello\n\nabcdefg\n")
    flags += ("--speculate", pair.speculate, "--dtype", "float32", "--prompts", prompts, "--raw")
    return selftest(pair.target, *flags, env=env)


def named(checks, status):
    return [name for name, check in checks.items() if check["status"] == status]


def assert_only_speed_may_fail(checks):
    """That verdict depends on what else the machine is doing."""
    assert set(named(checks, "fail")) <= {"speed"}
    alone, loaded = checks["speed"]["figures"]["loads"]
    assert alone["timed_share"] > 0 and loaded["timed_share"] > 0


def test_it_fails_on_an_engine_that_loses_kv_and_drafts_badly_in_batches(tmp_path):
    flags = ("--worker-cls", "tests.support.faulty_workers.LosesKvAndBatchedDrafts", "--max-depth", 3)
    flags += ("--max-tokens", 32, "--concurrency", 2, "--skip", "schema,resume,prefix,speed")
    env = {"PYTHONPATH": str(ROOT), "NATS_AUTH_TOKEN": "open-sesame"}

    status, checks, output = selftest_tiny_pair(tmp_path, *flags, "--hf-token", "hub-sesame", env=env)

    assert (status, named(checks, "fail")) == (1, ["greedy", "batch"])
    assert "more than rounding explains" in checks["greedy"]["reason"]
    assert named(checks, "pass") == ["chip", "plan", "memory", "start", "runner", "scheduler", "backends"]
    assert checks["backends"]["reason"] == "The target uses CPU_ATTN, and the drafter CPU_ATTN."
    assert "--worker-cls" in checks["mix-ngram"]["reason"]
    assert "sesame" not in output


@pytest.mark.thorough
def test_with_no_flags_it_runs_every_check_on_a_real_model():
    _, checks, output = selftest(env={})
    assert SMALL_MODEL in output
    assert {"greedy", "schema", "batch", "resume", "prefix"} <= set(named(checks, "pass"))
    assert_only_speed_may_fail(checks)


@pytest.mark.thorough
def test_a_sound_engine_passes_also_when_split(tmp_path):
    flags = ("--connector", "nixl", "--max-model-len", 1024, "--max-depth", 4, "--skip", "speed")
    status, checks, _ = selftest_tiny_pair(tmp_path, *flags, env={})
    assert (status, named(checks, "skipped")) == (0, ["driver", "graphs", "speed"])


@pytest.mark.thorough
def test_it_passes_on_the_runner_and_the_release_that_gpus_get(tmp_path):
    flags = ("--max-model-len", 128, "--max-num-seqs", 2, "--max-depth", 2, "--max-tokens", 12)
    flags += ("--concurrency", 2, "--skip", "prefix")
    _, checks, _ = selftest_tiny_pair(tmp_path, *flags, env=runner_v2.environment("0.36"))
    assert checks["runner"]["reason"] == "Model Runner V2."
    assert {"greedy", "batch", "resume", "mix-ngram"} <= set(named(checks, "pass"))
    assert_only_speed_may_fail(checks)
