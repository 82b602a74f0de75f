"""The governor's benchmarks compute what they say that they do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "dev" / "benchmarks"
HEADER = "target,method,dataset,n,output_tok_s,mean_accepted_length,per_position\n"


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
