"""Reads prompt files as people have them."""

import logging
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.tuning.prompts.formats import decode, records
from draftlane.tuning.prompts.records import BadRecord, Prompt, to_prompt, unused_options

__all__ = ["BUILT_IN", "Prompt", "read_prompts"]

log = logging.getLogger(__name__)

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
"""A few prompts of each kind, from those that a drafter predicts well to those that it cannot."""


def read_prompts(path: Path) -> list[Prompt]:
    """At least one prompt, in the file's order. The first bad record stops the reading, and is named."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the prompt file {path}: {error.strerror}.") from None
    prompts: list[Prompt] = []
    unused: set[str] = set()
    try:
        for place, record in records(decode(data), path.suffix.lower()):
            prompts.append(to_prompt(record, place))
            unused |= unused_options(record)
    except BadRecord as error:
        raise UsageError(f"{path}, {error.place}: {error.problem}.") from None
    if not prompts:
        raise UsageError(f"{path} holds no prompts.")
    if unused:
        log.warning("Only the prompts in %s are used, not its %s.", path, ", ".join(sorted(unused)))
    return prompts
