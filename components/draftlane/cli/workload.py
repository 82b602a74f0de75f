"""The flags that name the prompts of a command that measures or trains."""

import argparse
from pathlib import Path

from draftlane.tuning.prompts import BUILT_IN, PromptFile


def add_arguments(parser: argparse.ArgumentParser, required: bool = False) -> None:
    about = "JSON Lines, JSON, CSV or text"
    add_files(parser, "--prompts", about if required else f"{about} (default: a dozen of our own)", required)
    add_field(parser)
    parser.add_argument("--raw", action="store_true", help="use no chat template, as for a base model")


def add_files(parser: argparse.ArgumentParser, flag: str, about: str, required: bool = False) -> None:
    parser.add_argument(
        flag,
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        required=required,
        metavar="PATH",
        help=f"{about}; files or folders, gzipped or not",
    )


def add_field(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompt-field",
        metavar="NAME",
        help="the field or column that holds the prompt; a.b for a nested one",
    )


def prompt_files(args: argparse.Namespace) -> list[PromptFile]:
    return [PromptFile(path, args.prompt_field, args.raw) for path in args.prompts or [BUILT_IN]]
