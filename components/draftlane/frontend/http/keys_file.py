"""Reads `--api-keys-file`. Any part of a faulty line could be a key, so an error gives only its number."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from draftlane.errors import UsageError
from draftlane.frontend.teams.team import Team

MAX_NAME_LENGTH = 128
_MAX_FILE_BYTES = 2**22
_KEY = re.compile(r"[!-~]+")
_NULLS = ("~", "null", "Null", "NULL", "None")
_FORMAT = "Write `name: key` or `name: [key, key]` on each line, in YAML, or the same as a JSON object."


class _BadLine(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {problem}")


def read_keys_file(path: Path) -> dict[str, Team]:
    """The team of each key."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read --api-keys-file {path}: {error.strerror}.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"--api-keys-file {path} is larger than {_MAX_FILE_BYTES} bytes.")
    try:
        # As nodes, so that `no` and `007` stay text, and a repeated name does not replace the first.
        return _teams_by_key(yaml.compose(content, yaml.CBaseLoader))
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        problem = f"line {mark.line + 1 if mark else 1}: this is not one YAML document. {_FORMAT}"
    except yaml.YAMLError:
        problem = "it is not UTF-8 text. Save it as UTF-8."
    except (_BadLine, EOFError) as error:
        problem = str(error)
    raise UsageError(f"--api-keys-file {path}, {problem}")


def _teams_by_key(root: yaml.Node | None) -> dict[str, Team]:
    if root is None or not root.value:
        raise EOFError(f"it has no keys. {_FORMAT}")
    if not isinstance(root, yaml.MappingNode):
        raise _BadLine(root, f"this does not map names to keys. {_FORMAT}")
    teams: dict[str, Team] = {}
    seen: set[str] = set()
    for name_node, keys_node in root.value:
        name = _name(name_node)
        if name in seen:
            raise _BadLine(name_node, "an earlier line has this name. List its keys as `name: [key, key]`.")
        seen.add(name)
        team = Team(name)
        if isinstance(keys_node, yaml.MappingNode):
            team, keys_node = _long_form(name, keys_node)
        for key in _keys(keys_node):
            if teams.setdefault(key, team) is not team:
                raise _BadLine(name_node, "an earlier name has the same key. Give each name its own.")
    return teams


def _long_form(name: str, node: yaml.MappingNode) -> tuple[Team, yaml.Node]:
    """The team, and its keys."""
    settings: dict[str, Any] = {}
    for setting_node, value in node.value:
        setting = str(setting_node.value).replace("-", "_")
        if setting not in _SETTINGS:
            raise _BadLine(
                setting_node, f"this is no setting. A name takes a key, or {', '.join(_SETTINGS)}."
            )
        if setting in settings:
            raise _BadLine(setting_node, f"`{setting}` is given twice. Keep one.")
        read, expected = _SETTINGS[setting]
        try:
            settings[setting] = read(value)
        except (ValueError, TypeError, KeyError):
            raise _BadLine(value, f"`{setting}` must be {expected}.") from None
    if "keys" not in settings:
        raise _BadLine(node, "this name has no `keys`. Add `keys: [key]`.")
    keys = settings.pop("keys")
    return Team(name, **settings), keys


def _within(least: float, kind: Callable[[str], Any]) -> Callable[[yaml.Node], Any]:
    def read(node: yaml.Node) -> Any:
        value = kind(node.value)
        if not least <= value < 2**62:
            raise ValueError(value)
        return value

    return read


def _listed(node: yaml.Node) -> tuple[str, ...]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    names = tuple(str.strip(item.value) for item in items)
    if not names or not all(names) or any(name in _NULLS or "," in name for name in names):
        raise ValueError(names)
    return names


_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_COUNT = _within(1, int), "a whole number from 1 up, in digits alone"
_SETTINGS: dict[str, tuple[Callable[[yaml.Node], Any], str]] = {
    "keys": (lambda node: node, ""),
    "priority": (_within(-(2**62), int), "a whole number; the lower goes first"),
    "share": (_within(0.001, float), "a number from 0.001 up, such as 2 or 0.5"),
    "max_requests": _COUNT,
    "tokens_per_minute": _COUNT,
    "models": (_listed, "a list of models, such as [a, b]"),
    "lanes": (_listed, "a list of lanes, such as [a, b]"),
    "record": (lambda node: _SWITCHES[str.lower(node.value)], "true or false"),
}
"""How to read each, and what it takes."""


def _name(node: yaml.Node) -> str:
    name = unicodedata.normalize("NFC", " ".join(node.value.split())) if isinstance(node.value, str) else ""
    if not name or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise _BadLine(node, f"a name must be 1 to {MAX_NAME_LENGTH} printable characters.")
    return name


def _keys(node: yaml.Node) -> Iterator[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) and node.value else [node]
    for item in items:
        if isinstance(item, yaml.MappingNode):
            raise _BadLine(item, f"a key was expected here, not a mapping. {_FORMAT}")
        key = item.value.strip() if isinstance(item, yaml.ScalarNode) else ""
        if not key or key in _NULLS:
            raise _BadLine(item, "the key is missing. If it begins with a sign such as #, put it in quotes.")
        if key.startswith("$"):
            raise _BadLine(item, "variables are not expanded in this file. Write the key itself.")
        if not _KEY.fullmatch(key):
            raise _BadLine(item, f"a key must be one word of ASCII letters, digits and signs. {_FORMAT}")
        yield key
