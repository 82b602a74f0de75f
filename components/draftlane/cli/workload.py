"""The prompts of a command that measures or trains."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.tuning.prompts import BUILT_IN, Prompt, read_prompts

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        required=required,
        default=BUILT_IN,
        metavar="FILE",
        help="JSON Lines, JSON, CSV or text" + "; default: a dozen of Draftlane's own" * (not required),
    )
    parser.add_argument("--raw", action="store_true", help="use no chat template, as for a base model")


def read(args: argparse.Namespace, count: int) -> list[Prompt]:
    """At most `count`, spread evenly: files are often sorted by kind."""
    prompts = read_file(args.prompts, args.raw)
    if len(prompts) <= count:
        return prompts
    log.info("Using %d of %d prompts; --num-prompts changes that", count, len(prompts))
    return [prompts[index * len(prompts) // count] for index in range(count)]


def read_file(path: Path, raw: bool) -> list[Prompt]:
    prompts = read_prompts(path)
    if not raw:
        return prompts
    if conversation := next((prompt for prompt in prompts if len(prompt.messages) > 1), None):
        raise UsageError(f"{path}, {conversation.place}: a conversation needs a template; drop --raw.")
    return [replace(prompt, raw=True) for prompt in prompts]
