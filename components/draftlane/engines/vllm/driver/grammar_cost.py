"""Estimates the work of compiling a structured output's grammar, without doing it. Pure.

XGrammar tests the whole vocabulary against every state of a grammar before the first token, and cannot be
interrupted. Size says little about that: `^([a-z ]{0,100}){0,50}$` takes minutes. The unit here is one state
that many tokens can pass, which took about 30 ms of CPU with XGrammar 0.2.8 and a vocabulary of 49,152.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_UNROLLED = 128
"""XGrammar writes a counted repetition out this far, and uses a counter beyond."""
PROPERTIES_PER_STATE = 100
OPTIONAL_PAIRS_PER_STATE = 6000
"""Any optional property can follow any earlier one, so their cost is quadratic."""

_REGEX_PART = re.compile(
    r"(?P<wide>\[(?:\\.|[^\]\\])*+\]?|\\[DSWpPw]|\.)|\\.|(?P<open>\()|(?P<close>\))"
    r"|\{(?:\d*+,)?(?P<times>\d{1,18}+),?\}|.",
    re.DOTALL,
)


def compile_cost(constraint: Mapping[str, Any]) -> float:
    """`constraint` is as in `EngineRequest.structure`."""
    patterns = {constraint.get("regex", ""), constraint.get("grammar", "")}
    lengths = set()
    cost = 0.0
    for schema in _schemas(constraint):
        if isinstance(schema.get("pattern"), str):
            patterns.add(schema["pattern"])
        bounds = [schema[key] for key in ("minLength", "maxLength") if isinstance(schema.get(key), int)]
        lengths.add(max([0, *bounds]))
        cost += len(_properties(schema)) / PROPERTIES_PER_STATE
        cost += _optional_properties(schema) ** 2 / OPTIONAL_PAIRS_PER_STATE
    # Equal patterns, and equal lengths, are compiled once.
    return cost + sum(map(_regex_cost, patterns)) + sum(min(length, MAX_UNROLLED) for length in lengths)


def most_optional_properties(constraint: Mapping[str, Any]) -> int:
    """In any one object."""
    return max(map(_optional_properties, _schemas(constraint)), default=0)


def _schemas(constraint: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Every object in a JSON schema or a structural tag, at any depth."""
    pending = [constraint.get("json"), json.loads(constraint.get("structural_tag", "null"))]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            pending.extend(value.values())
        elif isinstance(value, list):
            pending.extend(value)


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _optional_properties(schema: dict[str, Any]) -> int:
    required = schema.get("required")
    names = {name for name in required if isinstance(name, str)} if isinstance(required, list) else set()
    return len(_properties(schema).keys() - names)


def _regex_cost(pattern: str) -> float:
    """Its character classes, with counted repetitions written out. That much of EBNF is spelt the same."""
    groups = [0.0]  # The cost so far of each one that is open.
    previous = 0.0  # The cost of what a count would repeat.
    for part in _REGEX_PART.finditer(pattern):
        if part["open"]:
            groups.append(0.0)
            previous = 0.0
        elif part["close"] and len(groups) > 1:
            previous = groups.pop()
            groups[-1] += previous
        elif part["times"]:
            copies = min(int(part["times"]), MAX_UNROLLED)
            if copies > 1:
                groups[-1] += previous * (copies - 1)
        else:
            previous = 1.0 if part["wide"] else 0.0
            groups[-1] += previous
    return sum(groups)
