"""vLLM's command line, read the way vLLM reads it, without importing vLLM.

Only the spelling is known here. Whether a flag exists is for vLLM's own parser to say.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from draftlane.errors import UsageError

_SHORT_NAMES = {
    **{f"-O{level}": "optimization-level" for level in ("", 0, 1, 2, 3)},
    "-ac": "attention-config",
    "-cc": "compilation-config",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}
_SAME_SETTING = {
    "attention-backend": ("attention-config", "backend"),
    "moe-backend": ("kernel-config", "moe_backend"),
}
"""Flags that are shorthand for one key of a JSON flag."""

_FLAG = re.compile(r"--?[A-Za-z]")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_UNITS = {"": 1} | {
    unit: base**power
    for base, units in ((1000, "kmgt"), (1024, "KMGT"))
    for power, unit in enumerate(units, start=1)
}


@dataclass(frozen=True)
class Flag:
    name: str
    """The long name, with dashes, less its `--` or `--no-`."""
    keys: tuple[str, ...]
    """The path after the dot in `--flag.key.subkey VALUE`."""
    value: str | bool
    tokens: tuple[str, ...]
    """As typed."""

    @classmethod
    def parse(cls, tokens: Sequence[str]) -> Self:
        spelling, equals, inline = tokens[0].partition("=")
        name, *keys = spelling.split(".")
        name = name.replace("_", "-")
        name = _SHORT_NAMES.get(name) or name.lstrip("-")
        value: str | bool
        if equals:
            value = inline
        elif len(tokens) > 1:
            value = tokens[1]
        else:
            value = not name.startswith("no-")
        return cls(name.removeprefix("no-"), tuple(keys), value, tuple(tokens))


@dataclass(frozen=True)
class VllmFlags:
    """Where a flag is given twice, the last one counts."""

    flags: tuple[Flag, ...] = ()

    @classmethod
    def parse(cls, argv: Iterable[str]) -> Self:
        groups: list[list[str]] = []
        for token in argv:
            if _FLAG.match(token):
                groups.append([token])
            elif groups:
                groups[-1].append(token)
            else:
                raise UsageError(
                    f"unexpected argument {token!r}: name one model, and put it before the flags"
                )
        return cls(tuple(Flag.parse(group) for group in groups))

    @property
    def argv(self) -> tuple[str, ...]:
        return tuple(token for flag in self.flags for token in flag.tokens)

    def __contains__(self, name: str) -> bool:
        return self._value(name) is not None

    def has_value(self, name: str) -> bool:
        return isinstance(self._value(name), str)

    def without(self, *names: str) -> Self:
        return type(self)(tuple(flag for flag in self.flags if flag.name not in names))

    def over(self, defaults: Iterable[str]) -> Self:
        """These flags, after those of the defaults that they do not set in any spelling."""
        kept = tuple(flag for flag in self.parse(defaults).flags if flag.name not in self)
        return type(self)(kept + self.flags)

    def switch(self, name: str) -> bool | None:
        """True for `--name`, False for `--no-name`, None for neither."""
        value = self._value(name)
        return None if value is None else value is not False

    def text(self, name: str) -> str | None:
        value = self._value(name)
        if isinstance(value, bool):
            raise UsageError(f"--{name} needs a value")
        return value

    def count(self, name: str) -> int | None:
        """A whole number from 1 up. As in vLLM, 8k is 8,000 and 8K is 8,192."""
        text = self.text(name)
        if text is None:
            return None
        size = _SIZE.fullmatch(text.strip())
        count = Decimal(size[1]) * _UNITS[size[2]] if size else 0
        if count < 1 or count % 1:
            raise UsageError(f"--{name} is {text!r}; give a whole number from 1 up")
        return int(count)

    def number(self, name: str) -> float | None:
        text = self.text(name)
        try:
            return None if text is None else float(text)
        except ValueError:
            raise UsageError(f"--{name} is {text!r}; give a number") from None

    def mapping(self, name: str) -> dict[str, Any]:
        """A JSON flag. As in vLLM, dotted keys merge with each other and replace a whole object."""
        given = [flag for flag in self.flags if flag.name == name]
        merged: dict[str, Any] = {}
        for flag in (flag for flag in given if flag.keys):
            if isinstance(flag.value, bool):
                raise UsageError(f"{flag.tokens[0]} needs a value")
            node = merged
            for key in flag.keys[:-1]:
                if not isinstance(node.get(key), dict):
                    node[key] = {}
                node = node[key]
            node[flag.keys[-1]] = _json_or_text(flag.value)
        if merged or not given:
            return merged
        return json_object(f"--{name}", self.text(name) or "")

    def _value(self, name: str) -> str | bool | None:
        for flag in reversed(self.flags):
            if flag.name == name:
                return flag.value
        if name in _SAME_SETTING:
            parent, key = _SAME_SETTING[name]
            value = self.mapping(parent).get(key)
            if value is not None:
                return str(value)
        return None


def json_object(origin: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{origin} is not JSON ({error.msg} at character {error.pos + 1}); "
            """quote it for the shell, as in '{"key": "value"}'"""
        ) from None
    if not isinstance(value, dict):
        raise UsageError(f"""{origin} is {text}; give a JSON object, as in '{{"key": "value"}}'""")
    return value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
