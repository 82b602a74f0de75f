"""The speed benchmark sends and computes what it says that it does."""

import importlib
import json
import random
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import pytest

from draftlane.errors import UsageError
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.load import RequestResult, Trial

SERVERS = ["draftlane", "plain", "depth 2", "depth 8"]


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "dev" / "benchmarks")
    return importlib.import_module("speed")


def logged(speed, batch, workload, seconds, is_cold=False, text="a"):
    def trial(server, seconds):
        answer = RequestResult(text if server == "draftlane" else "a", 96, 1, 0, seconds, SpecDecodeStats())
        return speed.LoggedTrial(batch, workload, 1, is_cold, server, Trial((answer,), seconds))

    return list(map(trial, SERVERS, seconds))


def test_no_prompt_is_sent_twice(speed, tmp_path):
    (tmp_path / "more").mkdir()
    for name in speed.WORKLOADS:
        for folder, numbers in ((tmp_path, range(40)), (tmp_path / "more", range(35, 80))):
            lines = [json.dumps({"prompt": f"{name} {number}"}) for number in numbers]
            (folder / f"{name}.jsonl").write_text("\n".join(lines))

    schedule = speed.plan_schedule(speed.parse_arguments(["--workloads", str(tmp_path)]))

    others = [*(prompt for batch in schedule.cold for prompt in batch.prompts), *schedule.memory]
    measured = [prompt for batch in schedule.measured for prompt in batch.prompts]
    assert (len(others), len(measured)) == (96, 120)
    assert len({prompt.messages[0]["content"] for prompt in others + measured}) == 96 + 120
    assert Counter(len(batch.prompts) for batch in schedule.measured) == {1: 24, 12: 8}
    with pytest.raises(UsageError, match="chat has 56 prompts to measure"):
        speed.plan_schedule(speed.parse_arguments(["--workloads", str(tmp_path), "--rounds", "5"]))


def test_the_sampled_row_is_shown_and_stays_out_of_the_means(speed):
    trials = [*logged(speed, 0, "chat", [1, 2, 2, 2]), *logged(speed, 1, speed.SAMPLED, [1, 8, 8, 8])]

    summary = speed.summarise(trials, SERVERS)

    assert [cell["vs"]["plain"]["ratio"] for cell in summary["cells"]] == pytest.approx([2, 8])
    assert summary["vs_best_fixed"] == pytest.approx(2)


def test_a_stopped_run_is_summarised_and_drawn(speed, tmp_path):
    trials = [
        *logged(speed, 0, "chat", [2, 1, 1, 1], is_cold=True, text="b"),
        *logged(speed, 1, "chat", [1, 1, 1, 2]),
        *logged(speed, 2, "edit", [1, 9, 4, 3]),
        *logged(speed, 3, "edit", [1, 500]),
    ]
    setup = {"peers": SERVERS[1:], "model": "m", "speculate": "ngram", "vllm": "0", "machine": "x"}
    lines = [json.dumps(each) for each in (setup, *map(asdict, trials))]
    (tmp_path / "log").write_text("\n".join([*lines, '{"batch": 3, "work']))

    result = speed.read_result(tmp_path / "log")

    keys = ("vs_plain", "vs_best_fixed", "worst_vs_plain", "vs_table", "vs_suffix")
    assert [result[key] for key in keys] == pytest.approx([3, 2, 1, None, None])
    assert (result["best_fixed"], result["empty_memory"]["vs_plain"]) == ("depth 2", pytest.approx(0.5))
    assert (result["texts_equal"], result["texts"]["differing"]["draftlane"]) == (False, 1)
    [panel] = importlib.import_module("speed_chart").draw(result).axes
    assert [bar.get_height() for bar in panel.containers[-1]] == pytest.approx([1, 9])


def test_the_interval_holds_the_truth_about_19_times_in_20(speed):
    rng = random.Random(0)

    def holds():
        trials = []
        for workload, gain, noise, batches in (
            ("chat", 1, 0.2, 12),
            ("edit", 4, 0.1, 3),
            ("math", 2, 0.1, 3),
        ):
            for batch in range(batches):
                trials += logged(speed, batch, workload, [rng.lognormvariate(0, noise), gain])
        low, high = speed.summarise(trials, SERVERS[:2])["intervals"]["vs_plain"]
        return low <= 2 <= high

    assert 275 <= sum(holds() for _ in range(300)) <= 295
