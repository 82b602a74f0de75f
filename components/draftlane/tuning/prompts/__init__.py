"""Reads prompt files. The documented layouts are read, and whatever text is left out is named."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.tuning.prompts.formats import read_records
from draftlane.tuning.prompts.prompt import Prompt, PromptFile
from draftlane.tuning.prompts.records import EmptyRecord, to_prompt
from draftlane.tuning.text import BadRecord, decode

__all__ = ["BUILT_IN", "Prompt", "PromptFile", "list_places", "read_prompts", "spread"]

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
"""A few prompts of each kind, from those that a drafter predicts well to those that it cannot."""

_PLACES_LISTED = 8


def read_prompts(file: PromptFile) -> list[Prompt]:
    """At least one, in the file's order. An empty record is skipped, and a malformed one is an error."""
    try:
        prompts, notes = _parse(file.path.read_bytes(), file)
    except OSError as error:
        raise UsageError(f"Cannot read the prompt file {file.path}: {error.strerror}.") from None
    except BadRecord as error:
        raise UsageError(f"{file.path}, {error}.") from None
    if not prompts:
        raise UsageError(". ".join([f"{file.path} holds no prompts", *notes]) + ".")
    if not file.legacy:  # That reading is only tried, to see whether it is the one that began a run.
        for note in notes:
            log.warning("%s: %s.", file.path, note)
    return prompts


def spread(prompts: list[Prompt], count: int) -> list[Prompt]:
    """At most `count`, spread evenly: files are often sorted by kind."""
    if len(prompts) <= count:
        return prompts
    log.info("Using %d of %d prompts; --num-prompts changes that", count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def list_places(places: Sequence[str]) -> str:
    text = "; ".join(places[:_PLACES_LISTED])
    if len(places) > _PLACES_LISTED:
        text += f" and {len(places) - _PLACES_LISTED} more"
    return text


def _parse(data: bytes, file: PromptFile) -> tuple[list[Prompt], list[str]]:
    """With warnings for the user."""
    records, notes = read_records(decode(data), file)
    prompts, skipped = [], []
    left_out: dict[str, None] = {}
    for place, record in records:
        try:
            prompt, unused = to_prompt(record, place, file)
        except EmptyRecord:
            skipped.append(place)
        else:
            prompts.append(_as_raw(prompt) if file.raw else prompt)
            left_out |= dict.fromkeys(unused)
    if skipped:
        count = f"{len(skipped)} of {len(records)}"
        notes.append(f"Skipped {count} records, which have no user's text to answer: {list_places(skipped)}")
    if left_out:
        notes.append(f"Left out of the prompts: {', '.join(left_out):.500}. --prompt-field chooses the field")
    return prompts, notes


def _as_raw(prompt: Prompt) -> Prompt:
    if len(prompt.messages) > 1:
        raise BadRecord(prompt.place, "a conversation needs a template; drop --raw")
    return replace(prompt, raw=True)
