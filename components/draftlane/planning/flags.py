"""A command line's flags once they have been read, with the meaning that vLLM gives to their values."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

from draftlane.errors import UsageError

_SAME_SETTING = {
    "attention-backend": ("attention-config", "backend"),
    "moe-backend": ("kernel-config", "moe_backend"),
}
"""Flags that are shorthand for one key of a JSON flag."""

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)")
_STRING_OR_SIZE = re.compile(r'"(?:[^"\\]|\\.)*"|\b(\d+(?:\.\d+)?)([kmgtKMGT])\b')
_UNITS = {"": 1} | {
    unit: base**power
    for base, units in ((1000, "kmgt"), (1024, "KMGT"))
    for power, unit in enumerate(units, start=1)
}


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
    tokens: tuple[str, ...]
    """As typed, except that a command's own flag has hyphens for underscores."""
    values: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The path after the dot in `--flag.key.subkey VALUE`."""
    is_negation: bool = False

    @classmethod
    def of(cls, name: str, *values: str) -> Self:
        return cls(name, f"--{name}", (f"--{name}", *values), values)

    @property
    def argv(self) -> tuple[str, ...]:
        """As typed, except that an abbreviation is written out."""
        typed, rest = split_spelling(self.tokens[0])
        is_abbreviated = typed != self.spelling and self.spelling.startswith(typed)
        return (self.spelling + rest, *self.tokens[1:]) if is_abbreviated else self.tokens

    @property
    def value(self) -> str | bool:
        """The first, or else whether the flag turns its setting on."""
        return self.values[0] if self.values else not self.is_negation

    @property
    def is_joined(self) -> bool:
        """Its first value is in the same word, as in `--seed=1` or `-O3`."""
        return len(self.values) == len(self.tokens)

    @property
    def text(self) -> str:
        """Its only value."""
        if not self.values:
            raise UsageError(f"{self.spelling} needs a value")
        if len(self.values) > 1:
            raise UsageError(f"{self.spelling} takes one value; quote one with spaces, and name MODEL once")
        return self.values[0]

    def first_values(self, count: int) -> Self:
        dropped = len(self.values) - count
        return replace(self, values=self.values[:count], tokens=self.tokens[: len(self.tokens) - dropped])


@dataclass(frozen=True)
class Flags:
    """Where a flag is given twice, the last one counts."""

    flags: tuple[Flag, ...] = ()

    def __iter__(self) -> Iterator[Flag]:
        return iter(self.flags)

    def __len__(self) -> int:
        return len(self.flags)

    def __add__(self, later: "Flags") -> Self:
        return type(self)(self.flags + later.flags)

    @property
    def argv(self) -> tuple[str, ...]:
        return tuple(word for flag in self for word in flag.argv)

    @property
    def spans_nodes(self) -> bool:
        """The engine may have processes on other machines."""
        backends = (self.text("distributed-executor-backend"), self.text("data-parallel-backend"))
        return (self.count("nnodes") or 1) > 1 or "data-parallel-address" in self or "ray" in backends

    def __contains__(self, name: str) -> bool:
        return self.last(name) is not None

    def has_value(self, name: str) -> bool:
        return bool(self.words(name))

    def without(self, *names: str) -> Self:
        return type(self)(tuple(flag for flag in self if flag.name not in names))

    def only(self, *names: str) -> Self:
        return type(self)(tuple(flag for flag in self if flag.name in names))

    def over(self, defaults: Self) -> Self:
        """These flags, after those of the defaults that they do not set in any spelling."""
        return type(self)(tuple(flag for flag in defaults if flag.name not in self)) + self

    def last(self, name: str) -> Flag | None:
        for flag in reversed(self.flags):
            if flag.name == name:
                return flag
        if name in _SAME_SETTING:
            parent, key = _SAME_SETTING[name]
            value = self.mapping(parent).get(key)
            if value is not None:
                return Flag.of(name, str(value))
        return None

    def switch(self, name: str) -> bool | None:
        """True for `--name`, False for `--no-name`, None for neither."""
        flag = self.last(name)
        return None if flag is None else flag.value is not False

    def text(self, name: str) -> str | None:
        flag = self.last(name)
        return None if flag is None else flag.text

    def words(self, name: str) -> tuple[str, ...]:
        """The values of a flag that takes several."""
        flag = self.last(name)
        return () if flag is None else flag.values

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
        given = self.only(name)
        merged: dict[str, Any] = {}
        for flag in (flag for flag in given if flag.keys):
            node = merged
            for key in flag.keys[:-1]:
                if not isinstance(node.get(key), dict):
                    node[key] = {}
                node = node[key]
            key = flag.keys[-1].removesuffix("+")
            if key == flag.keys[-1]:
                node[key] = _json_or_text(flag.text)
            else:
                node[key] = [*node.get(key, ()), *flag.text.split(",")]
        if merged or not given:
            return merged
        return json_object(f"--{name}", expand_sizes(self.text(name) or ""))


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
