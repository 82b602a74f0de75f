"""Finds the subcommand and turns errors into exit codes. Only the chosen command's module is imported."""

import argparse
import io
import os
import sys
from importlib import import_module
from typing import NoReturn

from draftlane.cli import logs, secrets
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
    "estimate": "What would the n-gram drafter gain on your transcripts? Needs no GPU",
    "tune": "Measure drafters and depths on your prompts, and recommend one",
    "train": "Train a drafter for a model on your prompts, and measure it",
    "report": "Draw a sweep as one offline page",
}
TAKE_ENGINE_FLAGS = {"serve", "worker", "check", "verify", "tune", "train"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may not hold a model's name.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        secrets.hide()
        logs.configure()
        return _dispatch(sys.argv[1:])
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


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(
        prog="draftlane",
        description="LLM serving that makes speculative decoding pay without hand tuning.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=_version() if "--version" in argv else "")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if argv[:1] == [name]:
            import_module(f"draftlane.cli.{name}").add_arguments(command)
    args, rest = parser.parse_known_args(argv)
    if rest and args.command not in TAKE_ENGINE_FLAGS:
        raise UsageError(f"unrecognized arguments: {' '.join(rest)}. See `draftlane {args.command} --help`.")
    status: int = import_module(f"draftlane.cli.{args.command}").run(args, rest)
    return status


def _version() -> str:
    from importlib.metadata import version

    return f"draftlane {version('draftlane')}"
