"""Commands give the same result under an ASCII locale."""

import os
import subprocess
import sys

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def draftlane(*words):
    command = [sys.executable, "-m", "draftlane", *words]
    result = subprocess.run(command, env=os.environ | ASCII, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_names_from_a_file_and_from_the_command_line_are_printed_and_drawn(tmp_path):
    sweep = tmp_path / "größe.csv"
    sweep.write_text("target,method,n,output_tok_s,baseline_tok_s\nmodèle,ngram,2,20,10\n", "utf-8")

    printed = draftlane("report", sweep)

    assert printed.startswith("modèle\n") and printed.endswith("größe.html\n")
    assert "größe.csv" in sweep.with_suffix(".html").read_text("utf-8")
