"""The records of any run of JSON values: JSON Lines, an array, or objects of several lines each. Pure."""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftlane.tuning.prompts.messages import is_message
from draftlane.tuning.prompts.prompt import PromptFile
from draftlane.tuning.prompts.records import PROMPT_FIELDS, is_worth_naming
from draftlane.tuning.text import BadRecord

_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files with `cat` leaves their marks between records.
_COMMA = re.compile(r"\s*,?\s*")
_WRAPPERS = ("prompts", "data", "records", "requests")


def json_records(text: str, file: PromptFile) -> tuple[list[tuple[str, Any]], list[str]]:
    """With warnings for the user."""
    records: list[tuple[str, Any]] = []
    left_out: dict[str, None] = {}
    line, counted = 1, 0
    try:
        for start, number, value in _json_values(text):
            line += text.count("\n", counted, start)
            counted = start
            place = f"line {line}" if number is None else f"record {number}, line {line}"
            wrapper = _wrapper(value, place, file)
            if wrapper is None:
                records.append((place, value))
                continue
            for record in value.pop(wrapper):
                records.append((f"record {len(records) + 1}", record))
            left_out |= dict.fromkeys(f"`{name}`" for name in value if is_worth_naming(name, value[name]))
    except RecursionError:
        raise BadRecord(f"after line {line}", "the JSON is nested too deeply") from None
    except ValueError:  # Python's limit, of some thousands of digits.
        raise BadRecord(f"after line {line}", "a number has too many digits; put it in quotes") from None
    if left_out:
        return records, [f"Left out, because it is outside the list of records: {', '.join(left_out):.500}"]
    return records, []


def _wrapper(value: Any, place: str, file: PromptFile) -> str | None:
    """The name of the list in an object such as {"prompts": [...]}, which has no prompt of its own."""
    own_fields = [file.field.lower().partition(".")[0]] if file.field else PROMPT_FIELDS
    if not isinstance(value, dict) or any(name in value for name in own_fields):
        return None
    name = next((name for name in _WRAPPERS if isinstance(value.get(name), list)), None)
    if name == "data" and any(isinstance(item, str) for item in value[name]) and not file.legacy:
        raise BadRecord(
            place,
            "the texts in `data` may be prompts, or questions and their answers; "
            "name the list `prompts` to read each, or give --prompt-field data to read the first",
        )
    return name


def _json_values(text: str) -> Iterator[tuple[int, int | None, Any]]:
    """Offset, number in its array, and record. An array stands for its items, unless it is a conversation."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is noticed only on the next one.
            first = text.count("\n", 0, start) + 1
            found = text[error.pos : error.pos + 12]
            where = f"line {error.lineno}, column {error.colno}, before {found!r}"
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at {where})"
            raise BadRecord(f"line {error.lineno if text[start] == '[' else first}", problem) from None
        if not isinstance(value, list) or (value and is_message(value[0])):
            yield start, None, value
            continue
        position = start + 1
        for number, item in enumerate(value, start=1):
            position = _skip(_COMMA, text, position)
            yield position, number, item
            position = decoder.raw_decode(text, position)[1]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position
