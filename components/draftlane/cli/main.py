"""Finds the subcommand and turns errors into exit codes. Only the chosen command's module is imported."""

import argparse
import io
import os
import sys
from dataclasses import replace
from importlib import import_module
from typing import NoReturn

from draftlane import __version__
from draftlane.cli import logs, secrets
from draftlane.engines.vllm.command_line.config_file import with_config_file
from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.launch_line import CommandLine, read_launch_line, read_line
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.flags import Flag, Flags

COMMANDS = {
    "serve": "Serve a model: frontend, router and worker in one process",
    "frontend": "Run the OpenAI-compatible frontend of a cluster",
    "router": "Run the router of a cluster",
    "worker": "Run a model for a cluster",
    "status": "Show lanes, workers, acceptance and depth",
    "policy": "Show or change a lane's depth, weight and latency targets while it serves",
    "plan": "How many workers does each lane need to meet latency targets?",
    "check": "Will this target, drafter and hardware work? Loads no weights",
    "verify": "Does speculation leave the output unchanged?",
    "selftest": "Does speculation work on this machine? Checks output, acceptance and speed",
    "estimate": "What would the n-gram drafter gain on your transcripts? Needs no GPU",
    "tune": "Measure drafters and depths on your prompts, and recommend one",
    "train": "Train a drafter for a model on your prompts, and measure it",
    "report": "Draw a sweep as one offline page",
}
TAKE_ENGINE_FLAGS = {"serve", "worker", "check", "verify", "selftest", "tune", "train"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale's encoding may not hold a model's name.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        logs.configure()
        parser, line = read(sys.argv[1:])
        secrets.hide(sys.argv[1], line)
        args, engine_flags = divide(sys.argv[1], parser, line)
        status: int = import_module(f"draftlane.cli.{args.command}").run(args, engine_flags)
        return status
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


def read(argv: list[str]) -> tuple[argparse.ArgumentParser, CommandLine]:
    """The command's parser, and the one reading of what follows the command's name."""
    parser = _Parser(
        prog="draftlane",
        description="LLM serving that makes speculative decoding pay without hand tuning.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"draftlane {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    name, words = parser.parse_args(argv[:1]).command, argv[1:]
    command = commands.choices[name]
    import_module(f"draftlane.cli.{name}").add_arguments(command)

    own = {flag: action.nargs for action in command._actions for flag in action.option_strings}
    own |= secrets.key_flags(name)
    if name in TAKE_ENGINE_FLAGS:
        return command, read_launch_line(words, own)
    line = read_line(words, own)
    if name == "frontend":
        line = replace(line, flags=with_config_file(line.flags, own))
    return command, line


def divide(name: str, parser: argparse.ArgumentParser, line: CommandLine) -> tuple[argparse.Namespace, Flags]:
    """The command's own flags, and those that are left for its engine."""
    words, rest = list(line.positionals), []
    for flag in line.flags:
        if flag.spelling in parser._option_string_actions and not flag.keys:
            words += _for_argparse(flag)
        else:
            rest.append(flag)
    args = parser.parse_args(words, argparse.Namespace(command=name))
    if rest and name not in TAKE_ENGINE_FLAGS:
        fix = f"See `draftlane {name} --help`"
        if name == "frontend" and rest[0].spelling in all_flags().by_spelling:
            fix = "That flag concerns a model, so give it to `draftlane worker`"
        raise UsageError(f"unrecognized arguments: {rest[0].spelling}. {fix}.")
    return args, Flags(tuple(rest))


def parse(argv: list[str]) -> tuple[argparse.Namespace, Flags]:
    """Both steps, for a caller that has no secrets to hide."""
    return divide(argv[0], *read(argv))


def _for_argparse(flag: Flag) -> list[str]:
    """Joined to its flag, a value may begin with a dash."""
    if len(flag.values) == 1:
        return [f"{flag.spelling}={flag.text}"]
    return [flag.spelling, *flag.values]
