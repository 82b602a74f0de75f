"""`draftlane verify` against real engines, one of them broken on purpose."""

import json
from pathlib import Path

import pytest

from tests.support.checkpoints import write_pair
from tests.support.processes import draftlane

ROOT = Path(__file__).parents[2]


def verify(tmp_path, worker, *flags):
    pair = write_pair("eagle3", tmp_path)
    return draftlane(
        *("verify", pair.target, "--speculate", pair.speculate, "--dtype", "float32", *flags),
        *("--worker-cls", f"tests.support.faulty_workers.{worker}"),
        env={"PYTHONPATH": str(ROOT)},
        cold=False,
    )


def test_an_engine_that_loses_kv_is_caught(tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Hello\n\nabcdefg\n")

    run = verify(tmp_path, "LosesKv", "--prompts", prompts, "--raw", "--max-tokens", 48, "--depth", 3)

    assert run.returncode == 1, run.stderr
    assert "line 3, depth 3, 1 at once: token " in run.stdout
    assert "Corruption: 4 of 4 answers" in run.stdout
    assert "Do not serve with this drafter" in run.stdout


@pytest.mark.thorough
def test_rounding_is_counted_and_passes(tmp_path):
    run = verify(tmp_path, "RoundsDifferently", "--tolerance", 0.5, "--max-depth", 4, "--json")

    assert run.returncode == 0, run.stdout + run.stderr
    verdict = json.loads(run.stdout)
    assert verdict["result"] == "rounding"
    assert [(each["depth"], each["at_once"]) for each in verdict["rounds"]] == [
        ("auto", 12),
        ("4", 1),
        ("4", 12),
    ]
    for pinned in verdict["rounds"][1:]:
        assert 0 < pinned["accepted"] < pinned["drafted"]
        assert pinned["differences"]
        assert all(0 <= found["gap"] <= 0.5 for found in pinned["differences"])
    assert verdict["control"]["differences"] == []
