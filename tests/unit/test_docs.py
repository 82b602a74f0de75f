"""The manual's links lead somewhere, and it knows every command and flag."""

import argparse
import re
from importlib import import_module
from pathlib import Path

import pytest

from draftlane.cli.main import COMMANDS
from draftlane.cluster.engine_metrics import EngineMetrics

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_listed_with_all_its_flags(command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f"draftlane.cli.{command}").add_arguments(parser)
    documented = set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", "".join(page.read_text() for page in PAGES)))
    flags = [action.option_strings for action in parser._actions if action.option_strings]
    assert f"| `draftlane {command}" in (ROOT / "docs/reference.md").read_text()
    assert [spellings for spellings in flags if documented.isdisjoint(spellings)] == []


def test_every_metric_that_imitates_vllm_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    names = [family.name for family in EngineMetrics([]).collect() if family.name.startswith("vllm:")]
    endings = [name.removeprefix("vllm:").removeprefix("spec_decode") for name in names]
    assert len(names) > 20 and [name for name in endings if name not in manual] == []
