"""The GPU benchmark sends no prompt twice, and its runs add up to the right ratios."""

import importlib
from argparse import Namespace
from pathlib import Path

import pytest

from draftlane.errors import UsageError


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "dev" / "benchmarks")
    return importlib.import_module("gpu")


def trials(gpu, users, number=1, **seconds_by_arm):
    return [
        gpu.LoggedTrial(
            {"card": "any"}, arm.replace("_", ":"), number, users, [100] * 4, [seconds] * 4, 0.1, 1
        )
        for arm, seconds in seconds_by_arm.items()
    ]


def test_each_load_is_compared_with_its_own_best_lookup(gpu):
    alone = trials(gpu, 1, draftlane=1, vllm=4, suffix_8=2, ngram_2=3)
    busy = trials(gpu, 32, draftlane=4, vllm=2, suffix_8=8, ngram_2=2)

    summary = gpu.summarise(alone + busy)

    assert [load["best_lookup"] for load in summary["loads"]] == ["suffix:8", "ngram:2"]
    assert summary["loads"][1]["tokens_per_second"]["vllm"] == pytest.approx(32 * 50)
    assert summary["vs_plain"] == pytest.approx(2**0.5)
    assert summary["worst_vs_plain"] == pytest.approx(0.5)
    assert summary["vs_best_lookup"] == pytest.approx(1)


def test_arms_are_compared_only_on_the_rounds_that_both_ran(gpu):
    logged = trials(gpu, 8, draftlane=1, vllm=2) + trials(gpu, 8, number=2, draftlane=9)

    assert gpu.summarise(logged)["vs_plain"] == pytest.approx(2)


def test_a_run_without_peers_claims_no_ratio(gpu):
    summary = gpu.summarise(trials(gpu, 8, draftlane=1))

    assert summary["vs_plain"] is summary["worst_vs_plain"] is summary["vs_best_lookup"] is None


def test_more_rounds_keep_the_earlier_ones_and_repeat_no_prompt(gpu):
    short, long = (gpu.plan(iter(range(999)), Namespace(rounds=n, users=[32, 1])) for n in (1, 3))

    sent = [turn for batch in long for turn in batch.turns]
    assert long[: len(short)] == short
    assert len(sent) == len(set(sent)) == 16 + 3 * (64 + 4)


def test_too_few_conversations_are_refused_before_any_server_starts(gpu):
    with pytest.raises(UsageError, match="needs 80 conversations, and --transcripts has 50"):
        gpu.plan(iter(range(50)), Namespace(rounds=1, users=[32]))
