"""Finds the subcommand and turns errors into exit codes. Only the chosen command's module is imported."""

import argparse
import io
import os
import sys
from importlib import import_module
from typing import NoReturn

from draftlane import __version__
from draftlane.cli import logs, secrets
from draftlane.engines.vllm.command_line.config_file import with_config_file
from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.flags import split_spelling
from draftlane.engines.vllm.command_line.launch_line import model_first, spelt_out
from draftlane.errors import DraftlaneError, UsageError

COMMANDS = {
    "serve": "Serve a model: frontend, router and worker in one process",
    "frontend": "Run the OpenAI-compatible frontend of a cluster",
    "router": "Run the router of a cluster",
    "worker": "Run a model for a cluster",
    "status": "Show lanes, workers, acceptance and depth",
    "policy": "Show or change a lane's depth and weight while it serves",
    "check": "Will this target, drafter and hardware work? Loads no weights",
    "verify": "Does speculation leave the output unchanged?",
    "selftest": "Does speculation work on this machine? Checks output, acceptance and speed",
    "estimate": "What would the n-gram drafter gain on your transcripts? Needs no GPU",
    "tune": "Measure drafters and depths on your prompts, and recommend one",
    "train": "Train a drafter for a model on your prompts, and measure it",
    "report": "Draw a sweep as one offline page",
}
TAKE_ENGINE_FLAGS = {"serve", "worker", "check", "verify", "selftest", "tune", "train"}
TAKE_VLLM_FLAGS = {*TAKE_ENGINE_FLAGS, "frontend"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may not hold a model's name.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        argv = _with_config_file(sys.argv[1:])
        secrets.hide(argv)
        logs.configure()
        return _dispatch(argv)
    except DraftlaneError as error:
        return report(error)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1


def report(error: DraftlaneError) -> int:
    print(f"draftlane: error: {error}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1


def _with_config_file(argv: list[str]) -> list[str]:
    if argv and argv[0] in TAKE_VLLM_FLAGS:
        return [argv[0], *with_config_file(argv[1:])]
    return argv


def _dispatch(argv: list[str]) -> int:
    args, rest = parse(argv)
    status: int = import_module(f"draftlane.cli.{args.command}").run(args, rest)
    return status


def parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own flags, and those that are left for its engine."""
    parser = _Parser(
        prog="draftlane",
        description="LLM serving that makes speculative decoding pay without hand tuning.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"draftlane {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            import_module(f"draftlane.cli.{name}").add_arguments(command)
            argv = [name, *_as_vllm_reads(argv[1:], name, command)]
    args, rest = parser.parse_known_args(argv)
    if rest and args.command not in TAKE_ENGINE_FLAGS:
        fix = f"See `draftlane {args.command} --help`"
        if args.command == "frontend" and split_spelling(rest[0])[0] in all_flags().by_spelling:
            fix = "That flag concerns a model, so give it to `draftlane worker`"
        raise UsageError(f"unrecognized arguments: {' '.join(rest)}. {fix}.")
    return args, rest


def _as_vllm_reads(words: list[str], name: str, parser: argparse.ArgumentParser) -> list[str]:
    own = {flag: action.nargs for action in parser._actions for flag in action.option_strings}
    if name in TAKE_VLLM_FLAGS:
        words = spelt_out(words, own)
    return model_first(words, own, is_optional=name == "selftest") if name in TAKE_ENGINE_FLAGS else words
