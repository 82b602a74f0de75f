"""The records of any run of JSON values: JSON Lines, an array, or objects of several lines each. Pure."""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.messages import is_turn
from draftlane.tuning.prompts.records import PROMPT_FIELDS, name_left_out
from draftlane.tuning.text import BadRecord

_VALUE = re.compile(r"[^\s\ufeff]")  # Joining files with `cat` leaves their marks between records.
_WRAPPERS = ("prompts", "data", "records", "requests")


def json_records(text: str, field: str | None, is_named_json: bool, notes: Notes) -> list[tuple[str, Any]]:
    """Each after its place. A `ValueError` stands for a broken line among whole ones."""
    try:
        values = list(_values(text))
    except (ValueError, RecursionError) as error:
        lines = enumerate(text.split("\n"), start=1)
        values = [(f"line {number}", _parse_line(line)) for number, line in lines if _VALUE.search(line)]
        broken = sum(isinstance(value, ValueError) for _, value in values)
        if 2 * broken > len(values) or (2 * broken == len(values) and not is_named_json):
            raise BadRecord("not valid JSON", str(error)) from None
    return [record for place, value in values for record in _unwrapped(value, place, field, notes)]


def _values(text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while found := _VALUE.search(text, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        value, end = decoder.raw_decode(text, found.start())
        yield f"line {line}", value


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return ValueError("it is cut short, or not valid JSON")


def _unwrapped(value: Any, place: str, field: str | None, notes: Notes) -> list[tuple[str, Any]]:
    """An array stands for its items, unless it is a conversation. So does {"prompts": [...]}."""
    own_fields = [field.lower().partition(".")[0]] if field else PROMPT_FIELDS
    if isinstance(value, dict) and value.keys().isdisjoint(own_fields):
        name = next((name for name in _WRAPPERS if isinstance(value.get(name), list)), None)
        if name == "data" and any(isinstance(item, str) for item in value[name]):
            fix = "name the list `prompts` to read each, or give --prompt-field data to read the first"
            return [(place, ValueError(f"the texts in `data` may be prompts or answers; {fix}"))]
        if name:
            name_left_out({key: value[key] for key in value if key != name}, notes)
            value = value[name]
    if not isinstance(value, list) or is_turn(value):
        return [(place, value)]
    return [(f"record {number} from {place}", item) for number, item in enumerate(value, start=1)]
