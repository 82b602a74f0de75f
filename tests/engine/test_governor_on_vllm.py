"""Real vLLM, in float32, writes the same text as plain decoding while the depth changes under it."""

import json
import string

import pytest

from draftlane.engines.vllm.plan.sizing import NGRAM_DEFAULTS
from tests.support import runner_v2, warm
from tests.support.checkpoints import write_pair

LETTERS = ["abc", "mnop", "stu", "ghij"]
ALPHABET = string.ascii_lowercase
"""The target recites it, and jumps now and then. So a lookup in it is often right, but not always."""

# name: (runner, method, asynchronous)
CASES = {
    "ngram": ("v1", "ngram", False),
    "draft": ("v1", "draft", False),
    "dflash": ("v1", "dflash", False),
    "eagle3-v2": ("v2", "eagle3", False),
    "eagle3-v2-async": ("v2", "eagle3", True),
}


def describe(method, asynchronous, folder):
    """Every method has the same target. None is plain decoding."""
    pair = write_pair(method or "ngram", folder)
    ceiling, options = 4, {}
    if method == "ngram":
        ceiling, options = NGRAM_DEFAULTS.max_depth, dict(NGRAM_DEFAULTS.options)
    return {
        **{"target": pair.target, "method": method, "drafter": pair.drafter},
        **{"ceiling": ceiling, "options": options, "asynchronous": asynchronous},
        **{"prompts": [f"{ALPHABET} {letters}" for letters in LETTERS], "max_tokens": 32},
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each runner's cases share a process, started when the first of them is asked for."""
    folder = tmp_path_factory.mktemp("governed")
    cases = {"plain": ("v1", None, False), **CASES}
    results = {}

    def run(name):
        runner = cases[name][0]
        path = folder / f"{runner}.json"
        if not path.exists():
            its = {each: describe(*case[1:], folder) for each, case in cases.items() if case[0] == runner}
            path.write_text(json.dumps(its))
            extra = runner_v2.environment() if runner == "v2" else {"VLLM_USE_V2_MODEL_RUNNER": "0"}
            warm.run("tests.support.governed_engine", path, env=extra)
            results.update(json.loads(path.with_suffix(".out").read_text()))
        return results[name]

    return run


@pytest.mark.parametrize("name", CASES)
def test_output_equals_plain_decoding_while_the_depth_changes(runs, name):
    run = runs(name)
    assert run["runner_v2"] == (CASES[name][0] == "v2")
    assert run["tokens"] == runs("plain")["tokens"]

    drafting = run["metrics"][:-1]
    assert {1, 3} <= {depth for metrics in drafting for depth in metrics["per_step_drafted"]}
    accepted = sum(sum(metrics["per_step_accepted"]) for metrics in drafting)
    assert 0 < accepted < sum(metrics["num_draft_tokens"] for metrics in drafting)
    assert all(sum(metrics["histogram"]) > len(metrics["per_step_drafted"]) for metrics in drafting)


@pytest.mark.parametrize("name", CASES)
def test_an_opt_out_gets_no_drafts_and_all_its_steps_are_counted(runs, name):
    run = runs(name)
    metrics = run["metrics"][-1]
    assert metrics["num_draft_tokens"] == 0
    assert metrics["histogram"][0] == sum(metrics["histogram"]) == len(run["tokens"][-1]) - 1


@pytest.mark.parametrize("name", CASES)
def test_the_worker_hears_the_mode_and_the_estimates(runs, name):
    state = runs(name)["state"]
    assert state["mode"] == "uniform"
    assert state["batch_size"] == 0
    assert 0 < state["acceptance"][0] <= 1
    assert any(estimate["step_seconds"] for estimate in state["estimates"])


@pytest.mark.parametrize("name", CASES)
def test_steps_are_timed_and_compared_with_those_at_depth_zero(runs, name):
    run = runs(name)
    totals = run["state"]["totals"]
    longest = max(sum(metrics["histogram"]) for metrics in run["metrics"])
    assert totals["steps"] >= longest
    assert totals["steps"] > totals["timed_steps"] > totals["compared_steps"] > 0
    assert totals["baseline_seconds"] > 0 and totals["decode_seconds"] > 0
