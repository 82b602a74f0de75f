"""Which servers a sweep starts, and how they differ from the commands that it recommends."""

import json
import shlex

import pytest

from draftlane.engines.sim.backend import SimBackend
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import PreflightResult
from draftlane.tuning.replay.run import replay_config
from draftlane.tuning.sweep import launched
from draftlane.tuning.sweep.plan import SweepPlan
from draftlane.tuning.sweep.run import SweepConfig
from tests.support.checkpoints import write_pair
from tests.support.recordings import recorded

CONFIG = SweepConfig(SweepPlan([], [1], 1, 1), "", 9)


@pytest.fixture
def sweep(monkeypatch):
    """For each target but the baseline: its name, the flags measured, and the command recommended."""
    monkeypatch.setattr(launched, "serving_lane", lambda args: shlex.join(args.to_flags()))

    def sweep(engine, *drafters, config=CONFIG, **options):
        targets, _ = launched.launched_targets(engine, drafters, config, **options)
        return {each.name: (each.open(), shlex.join(each.command("auto"))) for each in targets[1:]}

    return sweep


def test_a_drafter_is_measured_without_its_memory_and_recommended_with_it(sweep):
    own = json.dumps({"method": "ngram", "num_speculative_tokens": 4})
    found = sweep(EngineArgs("m", "sim", mix_ngram=True), "ngram", own, "suffix", "eagle3:d")
    forgetful = [name for name, (flags, _) in found.items() if "--ngram-memory 0" in flags]
    assert forgetful == ["ngram", "eagle3:d --mix-ngram"]
    assert "--share-memory" not in found["suffix"][0]  # Without that, it remembers nothing.
    assert not any("memory" in command or "cached" in command for _, command in found.values())


def test_a_model_drafter_is_mixed_by_default_but_not_when_it_is_named(sweep, monkeypatch):
    check = SimBackend.check
    monkeypatch.setattr(
        SimBackend, "check", lambda *given: PreflightResult(check(*given).config, (), ["mtp", "ngram"])
    )
    assert list(sweep(EngineArgs("m", "sim"))) == ["mtp", "mtp --mix-ngram", "ngram"]
    assert list(sweep(EngineArgs("m", "sim"), "mtp")) == ["mtp"]


def test_a_replay_keeps_the_memory_and_a_trained_drafter_is_measured_as_it_is_served(sweep):
    replay = replay_config([recorded("/v1/completions", {}, 0)], "", 1)
    assert "--ngram-memory" not in sweep(EngineArgs("m", "sim"), "ngram", config=replay)["ngram"][0]
    [(measured, advised)] = sweep(EngineArgs("m", "sim"), "eagle3:d", as_served=True).values()
    assert "mix-ngram" not in measured + advised


def test_mixing_that_was_asked_for_and_cannot_be_done_is_an_error(sweep, tmp_path):
    pair = write_pair("eagle3", tmp_path)
    engine = EngineArgs(
        str(pair.target), engine_flags=read_flags(["--worker-cls", "my.Worker"]), mix_ngram=True
    )
    with pytest.raises(UsageError, match="--mix-ngram cannot be used with --worker-cls"):
        sweep(engine, pair.speculate)
