"""Anyone on a machine can read a process's arguments. So a key given as a flag moves to the environment."""

import os
import sys

_HUB = {"--hf-token": "HF_TOKEN"}
_KEYS = {"--api-key": "DRAFTLANE_API_KEY", "--admin-key": "DRAFTLANE_ADMIN_KEY"}
# A client prefers this variable, and a key given as a flag must win.
_CLIENT = dict.fromkeys(_KEYS, "DRAFTLANE_ADMIN_KEY")
_BY_COMMAND = {
    "serve": _KEYS | _HUB,
    "frontend": _KEYS,
    "worker": _HUB,
    "status": _CLIENT,
    "policy": _CLIENT,
    "check": _HUB,
    "verify": _HUB,
    "estimate": _HUB,
    "tune": _CLIENT | _HUB,
    "train": _HUB,
}


def split(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The arguments that may stay, and the variables that stand for the rest."""
    flags = _BY_COMMAND.get(argv[0], {}) if argv else {}
    kept, moved, rest = [], {}, argv[::-1]
    while rest:
        word = rest.pop()
        flag, joined, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in flags and (joined or (rest and not rest[-1].startswith("--"))):
            moved[flags[flag]] = value if joined else rest.pop()
        else:
            kept.append(word)
    return kept, moved


def hide() -> None:
    """Replaces this process with the same command, if its arguments hold a secret."""
    kept, moved = split(sys.argv[1:])
    if moved:
        program = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [sys.executable, *program, *kept], os.environ | moved)
