"""The flags of `vllm serve`, as dev/flag_table.py wrote them down for each release.

Like the modules that read it, this needs only the standard library, because dry runs use it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path

from draftlane.engines.vllm.plan.capabilities import RELEASES

_TABLES = Path(__file__).with_name("flag_tables")
_OURS = ("--endpoint",)
"""Flags of Draftlane's other engines that would pass for the start of one of vLLM's."""


@dataclass(frozen=True)
class FlagSpec:
    name: str
    """The long name, less its `--`."""
    aliases: Sequence[str] = ()
    negations: Sequence[str] = ()
    """The spellings that turn a switch off."""
    server: bool = False
    """It is the API server's, and not the engine's."""
    type: str | None = None
    """int, float, size, size or auto, json, config (JSON that fills a class), text, or name (a choice in
    any case, with - or _). None for a switch."""
    nargs: str | None = None
    """As in argparse."""
    nullable: bool = False
    """It takes `None` for a value."""
    choices: Sequence[str] = ()
    keys: Sequence[str] = ()
    """Those that a config may have. Empty where any will do."""
    bounds: Mapping[str, float] = field(default_factory=dict)
    """By pydantic's names: gt, ge, lt and le. Like `members`, they are checked after parsing."""
    members: Sequence[str] = ()
    """Those of an enumeration, which may be given in any case."""

    @property
    def spellings(self) -> tuple[str, ...]:
        return (f"--{self.name}", *self.aliases, *self.negations)


@dataclass(frozen=True)
class FlagTable:
    version: str
    specs: Mapping[str, FlagSpec]
    """By name."""

    @cached_property
    def by_spelling(self) -> dict[str, FlagSpec]:
        return {spelling: spec for spec in self.specs.values() for spelling in spec.spellings}

    def complete(self, spelling: str) -> str:
        """As in vLLM, the start of a long flag stands for it if no other flag starts so."""
        if spelling in self.by_spelling or spelling in _OURS or not spelling.startswith("--"):
            return spelling
        matches = [each for each in self.by_spelling if each.startswith(spelling)]
        return matches[0] if len(matches) == 1 else spelling


@cache
def table_of(version: str) -> FlagTable:
    entries = json.loads((_TABLES / f"{version}.json").read_text("utf-8"))
    return FlagTable(version, {name: FlagSpec(name, **entry) for name, entry in entries.items()})


@cache
def all_flags() -> FlagTable:
    """Those of every release. A command line is read by this, and then checked against one release."""
    specs: dict[str, FlagSpec] = {}
    for release in RELEASES:
        for name, spec in table_of(release.version).specs.items():
            older = specs.get(name, spec)
            aliases, negations = {*older.aliases, *spec.aliases}, {*older.negations, *spec.negations}
            specs[name] = replace(spec, aliases=sorted(aliases), negations=sorted(negations))
    return FlagTable("any", specs)
