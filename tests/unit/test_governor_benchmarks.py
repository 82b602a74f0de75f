"""The governor's benchmarks compute what they say that they do."""

import importlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

BENCHMARKS = Path(__file__).parents[2] / "dev" / "benchmarks"
HEADER = "target,method,dataset,n,output_tok_s,mean_accepted_length,per_position\n"


@pytest.fixture
def speed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("speed")


def replay(tmp_path, text):
    (tmp_path / "sweeps.csv").write_text(text)
    command = [sys.executable, BENCHMARKS / "replay.py", tmp_path / "sweeps.csv", "--json"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_replay_explores_and_finds_the_best_row(tmp_path):
    rows = "m,mtp,d,1,1000,1.8,0.8\nm,mtp,d,2,700,2.4,0.8;0.6\nm,mtp,d,3,500,2.8,0.8;0.6;0.4\n"
    result = json.loads(replay(tmp_path, HEADER + rows).stdout)
    [sweep] = result["sweeps"]
    assert (sweep["best_depth"], sweep["usual_depth"]) == (1, 1)
    assert sweep["probing"] > 0
    assert result["mean"] == result["worst"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("text", "complaint"), [(HEADER, "no rows"), ("a,b\n1,2\n", "no column 'n'")])
def test_replay_names_what_is_wrong_with_a_file(tmp_path, text, complaint):
    process = replay(tmp_path, text)
    assert process.returncode == 2
    assert complaint in process.stderr


def test_the_best_fixed_depth_is_one_depth_for_every_bucket(speed):
    def bucket(draftlane, shallow, deep):
        rates = dict.fromkeys(speed.Contest("model", "ngram").servers, 100) | {
            "depth 2": shallow,
            "depth 16": deep,
            "table": 50,
        }
        return speed.Cell("w", 1, {name: [rate] for name, rate in (rates | {"draftlane": draftlane}).items()})

    summary = speed.summarise([bucket(1000, shallow=400, deep=900), bucket(90, shallow=100, deep=25)])
    assert summary.pop("best_fixed") == "depth 2"
    assert summary == pytest.approx(
        {
            "vs_plain": 3,
            "vs_best_fixed": 1.5,
            "vs_table": 6,
            "worst_vs_plain": 0.9,
            "worst_vs_best_of_bucket": 0.9,
        }
    )


@pytest.mark.parametrize("room", [1, 3, 6, 7])
def test_every_server_runs_once_a_round_however_few_fit_in_memory(speed, room):
    class Lineup(speed.Lineup):
        def _has_room(self):
            return len(self._loaded) < room

        def _load(self, name):
            self._loaded[name] = (name, SimpleNamespace(close=lambda: None))
            assert len(self._loaded) <= room

    contest = speed.Contest("model", "ngram")
    lineup = Lineup(contest)
    for _ in range(3):
        assert sorted(name for heat in lineup.heats() for name in heat) == sorted(contest.servers)
