"""The one reader of prompts and logs. It skips what is odd, and names whatever it leaves out."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from draftlane.errors import UsageError
from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.formats import read_files
from draftlane.tuning.prompts.prompt import Conversation, Message, Prompt, PromptFile
from draftlane.tuning.prompts.records import RecordReader
from draftlane.tuning.prompts.repeats import without_repeats

__all__ = ["Conversation", "Message", "Prompt", "PromptFile"]

log = logging.getLogger(__name__)

T = TypeVar("T")

BUILT_IN = Path(__file__).with_name("built_in.jsonl")
"""A few prompts of each kind, from those that a drafter predicts well to those that it cannot."""


def read_prompts(*files: PromptFile) -> list[Prompt]:
    """At least one, in the files' order. Each ends at its record's last turn that awaits an answer."""
    return _read(files, RecordReader.prompt, "prompts")


def read_transcripts(*files: PromptFile) -> list[Conversation]:
    """At least one, in the files' order. Each answer is counted in only one of them."""
    return without_repeats(_read(files, RecordReader.conversation, "answers"))


def spread(prompts: list[Prompt], count: int) -> list[Prompt]:
    """At most `count`, spread evenly: files are often sorted by kind."""
    if len(prompts) <= count:
        return prompts
    log.info("Using %d of %d prompts; --num-prompts changes that", count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def _read(files: Sequence[PromptFile], convert: Callable[[RecordReader], T], wanted: str) -> list[T]:
    found, notes = [], Notes()
    for file, place, record in read_files(files, notes):
        try:
            found.append(convert(RecordReader(record, place, file, notes)))
        except (ValueError, RecursionError) as error:
            notes.add(f"Skipped a record ({error})", place)
    if not found:
        names = ", ".join(str(file.path) for file in files)
        raise UsageError(" ".join([f"{names} holds no {wanted}.", *notes.sentences()]))
    notes.warn()
    return found
