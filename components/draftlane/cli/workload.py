"""The flags that name the prompts of a command that measures or trains."""

import argparse
from pathlib import Path

from draftlane.tuning.prompts import BUILT_IN, PromptFile


def add_arguments(parser: argparse.ArgumentParser, required: bool = False) -> None:
    formats = "JSON Lines, JSON, CSV or text"
    parser.add_argument(
        "--prompts",
        type=Path,
        required=required,
        default=BUILT_IN,
        metavar="FILE",
        help=formats if required else f"{formats}; default: a dozen of Draftlane's own",
    )
    parser.add_argument(
        "--prompt-field",
        metavar="NAME",
        help="the field or column that holds the prompt; a.b for a nested one",
    )
    parser.add_argument("--raw", action="store_true", help="use no chat template, as for a base model")


def prompt_file(args: argparse.Namespace) -> PromptFile:
    return PromptFile(args.prompts, args.prompt_field, args.raw)
