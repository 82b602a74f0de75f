"""Holds this checkout to what the first release showed its users, and to what they stored with it.

`observe.py` looks at a Draftlane from outside. `record.py` ran it on the release and wrote `data/`, and the
tests run it on this checkout. Whatever the release had must still be there, and anything may be added.
"""

import json
import subprocess
from pathlib import Path

COMMIT = "69482bc"
DATA = Path(__file__).with_name("data")


def unpack(folder, commit=COMMIT):
    """Takes the release from git's history, and returns the `PYTHONPATH` that runs it."""
    archive = subprocess.check_output(["git", "archive", commit, "components"], cwd=DATA.parents[2])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return f"{folder}/components"


def released(name):
    path = DATA / name
    return json.loads(path.read_text()) if path.suffix == ".json" else set(path.read_text().splitlines())


def shape(value, path=""):
    """The path and type of each value in a JSON document. A null says nothing of the type, and has none."""
    if isinstance(value, dict):
        return {path}.union(*(shape(inner, f"{path}.{key}") for key, inner in value.items()))
    if isinstance(value, list):
        return {path}.union(*(shape(inner, f"{path}[]") for inner in value))
    if value is None:
        return {path}
    return {path, f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def lost(old, new):
    """What only the release had. Both are sets of lines."""
    assert old, "nothing was recorded"
    return sorted(old - new)
