"""The records of any run of JSON values: JSON Lines, an array, or objects of several lines each. Pure."""

import json
import re
from collections.abc import Iterator
from typing import Any

from draftlane.tuning.prompts.messages import is_message
from draftlane.tuning.prompts.prompt import PromptFile
from draftlane.tuning.prompts.records import PROMPT_FIELDS
from draftlane.tuning.text import BadRecord

_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files with `cat` leaves their marks between records.
_COMMA = re.compile(r"\s*,?\s*")
_WRAPPERS = ("prompts", "data", "records", "requests")


def json_records(text: str, file: PromptFile) -> Iterator[tuple[str, Any]]:
    line, counted = 1, 0
    try:
        for start, number, value in _json_values(text):
            line += text.count("\n", counted, start)
            counted = start
            place = f"line {line}" if number is None else f"record {number}, line {line}"
            wrapped = _wrapped_records(value, place, file)
            if wrapped is None:
                yield place, value
            else:
                yield from ((f"record {index}", record) for index, record in enumerate(wrapped, start=1))
    except RecursionError:
        raise BadRecord(f"after line {line}", "the JSON is nested too deeply") from None


def _wrapped_records(value: Any, place: str, file: PromptFile) -> list[Any] | None:
    """The list in an object such as {"prompts": [...]}, which has no prompt of its own."""
    own_fields = [file.field.lower().partition(".")[0]] if file.field else PROMPT_FIELDS
    if not isinstance(value, dict) or any(name in value for name in own_fields):
        return None
    for name in _WRAPPERS:
        listed = value.get(name)
        if not isinstance(listed, list):
            continue
        if name == "data" and any(isinstance(item, str) for item in listed) and not file.legacy:
            raise BadRecord(
                place,
                "the texts in `data` may be prompts, or questions and their answers; "
                "name the list `prompts` to read each, or give --prompt-field data to read the first",
            )
        return listed
    return None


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
