"""Which of each command's flags are secrets, and how they leave its arguments."""

import os
import sys
from dataclasses import replace

from draftlane.engines.vllm.command_line.launch_line import CommandLine
from draftlane.engines.vllm.command_line.secrets import API_KEY, HUB_TOKEN, KEYS, split_secrets

# A client prefers this variable, and a key given as a flag must win.
_CLIENT = dict.fromkeys(("api-key", "admin-key"), "DRAFTLANE_ADMIN_KEY")
_BY_COMMAND = {
    "serve": KEYS | HUB_TOKEN,
    "frontend": KEYS,
    "worker": HUB_TOKEN,
    "status": _CLIENT,
    "policy": _CLIENT,
    "plan": _CLIENT,
    "check": KEYS | HUB_TOKEN,
    "verify": HUB_TOKEN,
    "selftest": _CLIENT | HUB_TOKEN,
    "estimate": HUB_TOKEN,
    "tune": _CLIENT | HUB_TOKEN,
    "train": HUB_TOKEN,
}


def key_flags(command: str) -> dict[str, str | None]:
    """With their `nargs`. Argparse never sees them, so the command's parser need not know."""
    keys = {name: variable for name, variable in _BY_COMMAND.get(command, {}).items() if name in KEYS}
    return {f"--{name}": "+" if variable == API_KEY else None for name, variable in keys.items()}


def split(command: str, line: CommandLine) -> tuple[list[str], dict[str, str]]:
    """The arguments that may stay, and the variables that stand for the rest."""
    kept, moved = split_secrets(line.flags, _BY_COMMAND.get(command, {}))
    return [command, *replace(line, flags=kept).argv], moved


def hide(command: str, line: CommandLine) -> None:
    """Replaces this process with the same command, if its arguments hold a secret."""
    kept, moved = split(command, line)
    if moved:
        program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [sys.executable, *program, *kept], os.environ | moved)
