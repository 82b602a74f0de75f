"""vLLM's command line, read the way vLLM reads it, without importing vLLM."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.errors import UsageError

_SAME_SETTING = {
    "attention-backend": ("attention-config", "backend"),
    "moe-backend": ("kernel-config", "moe_backend"),
}
"""Flags that are shorthand for one key of a JSON flag."""

_FLAG = re.compile(r"--?[A-Za-z]")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?)([kmgtKMGT])\b')
_UNITS = {"": 1} | {
    unit: base**power
    for base, units in ((1000, "kmgt"), (1024, "KMGT"))
    for power, unit in enumerate(units, start=1)
}


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def split_spelling(word: str) -> tuple[str, str]:
    """A flag's spelling, with hyphens for underscores, and what follows it: its `.keys` and `=value`."""
    spelling = re.split("[.=]", word, maxsplit=1)[0]
    return spelling.replace("_", "-"), word[len(spelling) :]


@dataclass(frozen=True)
class Flag:
    name: str
    """The long name, with dashes, less its `--` or `--no-`."""
    spelling: str
    """As typed, but written out, and with neither keys nor value."""
    keys: tuple[str, ...]
    """The path after the dot in `--flag.key.subkey VALUE`."""
    values: tuple[str, ...]
    is_negation: bool
    tokens: tuple[str, ...]
    """As typed."""

    @classmethod
    def parse(cls, tokens: Sequence[str]) -> Self:
        spelling, rest = split_spelling(tokens[0])
        if spelling.startswith("-O"):  # -O3, -O=3 or -O 3
            level = tokens[0][2:].removeprefix("=")
            spelling, rest = "--optimization-level", f"={level}" if level else ""
        spelling = all_flags().complete(spelling)
        path, equals, inline = rest.partition("=")
        values = (inline, *tokens[1:]) if equals else tuple(tokens[1:])
        spec = all_flags().by_spelling.get(spelling)
        if spec is None:
            name, is_negation = spelling.lstrip("-").removeprefix("no-"), spelling.startswith("--no-")
        else:
            name, is_negation = spec.name, spelling in spec.negations
        return cls(name, spelling, tuple(path.split(".")[1:]), values, is_negation, tuple(tokens))

    @property
    def value(self) -> str | bool:
        """The first, or else whether the flag turns its setting on."""
        return self.values[0] if self.values else not self.is_negation

    @property
    def is_joined(self) -> bool:
        return "=" in self.tokens[0]


@dataclass(frozen=True)
class VllmFlags:
    """Where a flag is given twice, the last one counts."""

    flags: tuple[Flag, ...] = ()

    @classmethod
    def parse(cls, argv: Iterable[str]) -> Self:
        groups: list[list[str]] = []
        for token in argv:
            if is_flag(token):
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

    @property
    def spans_nodes(self) -> bool:
        """The engine may have processes on other machines."""
        backends = (self.text("distributed-executor-backend"), self.text("data-parallel-backend"))
        return (self.count("nnodes") or 1) > 1 or "data-parallel-address" in self or "ray" in backends

    def __contains__(self, name: str) -> bool:
        return self._value(name) is not None

    def has_value(self, name: str) -> bool:
        return isinstance(self._value(name), str)

    def without(self, *names: str) -> Self:
        return type(self)(tuple(flag for flag in self.flags if flag.name not in names))

    def only(self, *names: str) -> Self:
        return type(self)(tuple(flag for flag in self.flags if flag.name in names))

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

    def words(self, name: str) -> tuple[str, ...]:
        """The values of a flag that takes several."""
        given = [flag for flag in self.flags if flag.name == name]
        return given[-1].values if given else ()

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
            key = flag.keys[-1].removesuffix("+")
            if key == flag.keys[-1]:
                node[key] = _json_or_text(flag.value)
            else:
                node[key] = [*node.get(key, ()), *flag.value.split(",")]
        if merged or not given:
            return merged
        return json_object(f"--{name}", expand_sizes(self.text(name) or ""))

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


def expand_sizes(text: str) -> str:
    """In the JSON of a config, vLLM takes a bare 80m for 80000000."""
    return _STRING_OR_SIZE.sub(_expand_size, text)


def _expand_size(match: re.Match[str]) -> str:
    number, unit = match.groups()
    return match[0] if number is None else str(int(Decimal(number) * _UNITS[unit]))


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(expand_sizes(text))
    except json.JSONDecodeError:
        return text
