"""The lock files follow pyproject.toml, and hold nothing of the machine that wrote them."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]


def pins() -> list[Requirement]:
    lines = [line for lock in ROOT.glob("dev/locks/*.txt") for line in lock.read_text().splitlines()]
    return [Requirement(line.rstrip("\\ ")) for line in lines if not line.startswith(("#", "    --hash="))]


def test_every_line_is_an_exact_version_from_an_index():
    loose = [pin for pin in pins() if pin.url or [rule.operator for rule in pin.specifier] != ["=="]]
    assert loose == []


def test_the_locks_satisfy_the_project():
    locked = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins()}
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = config["project"]
    extras = project["optional-dependencies"]
    wanted = project["dependencies"] + extras["cpu"] + extras["train"] + config["dependency-groups"]["dev"]
    unmet = [
        str(need)
        for need in map(Requirement, wanted)
        if (name := canonicalize_name(need.name)) not in locked or locked[name] not in need.specifier
    ]
    assert unmet == [], "run `bash dev/lock.sh`"
