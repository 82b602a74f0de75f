"""What follows a command's name: its flags, and the positional arguments that may stand among them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import isdir

from draftlane.engines.vllm.command_line.config_file import with_config_file
from draftlane.engines.vllm.command_line.reader import OwnFlags, is_flag, nargs, read_flags
from draftlane.errors import UsageError
from draftlane.planning.flags import Flag, Flags

_MODEL = re.compile(r"[\w.-]+/[\w.:-]+|(/|\./|\.\./|~|\w+://).*")
"""A name on the hub, a path or a URL."""


@dataclass(frozen=True)
class CommandLine:
    positionals: tuple[str, ...]
    flags: Flags

    @property
    def argv(self) -> list[str]:
        return [*self.positionals, *self.flags.argv]


def read_line(words: Sequence[str], own: OwnFlags) -> CommandLine:
    """For a command that runs no model. A value that its flag does not take is a positional argument."""
    line = _read(words, own)
    positionals, flags = list(line.positionals), []
    for flag in line.flags:
        kept = len(flag.values) - _surplus(flag, own)
        positionals += flag.values[kept:]
        flags.append(flag.first_values(kept))
    return CommandLine(tuple(positionals), Flags(tuple(flags)))


def read_launch_line(words: Sequence[str], own: OwnFlags) -> CommandLine:
    """As vLLM does, it takes the model anywhere, from `--model`, or from `--config`.

    The model is the only positional argument. Other stray values stay with their flags, to be refused there.
    """
    line = _read(words, own)
    if len(line.positionals) > 1:
        raise UsageError(f"unexpected argument {line.positionals[1]!r}: name one model")
    if line.positionals and "model" in line.flags:
        raise UsageError(f"the model is named twice, first as {line.positionals[0]}; drop --model")
    overfull = [flag for flag in line.flags if _surplus(flag, own)]
    if overfull and not line.positionals and "model" not in line.flags:
        line = _with_model_from(max(overfull, key=_ends_in_a_model), line.flags)

    flags = with_config_file(line.flags, own)
    model, flags = flags.text("model"), flags.without("model")
    if line.positionals:
        return replace(line, flags=flags)
    if model is not None:
        return CommandLine((model,), flags)
    holder = _list_with_the_model(line.flags, own)
    return _with_model_from(holder, flags) if holder else CommandLine((), flags)


def _read(words: Sequence[str], own: OwnFlags) -> CommandLine:
    positionals = tuple(takewhile(lambda word: not is_flag(word), words))
    return CommandLine(positionals, read_flags(words[len(positionals) :], own))


def _surplus(flag: Flag, own: OwnFlags) -> int:
    """How many more values it has than it takes."""
    takes = nargs(flag, own)
    if takes in ("+", "*"):
        return 0
    return max(0, len(flag.values) - (takes if isinstance(takes, int) else 1))


def _list_with_the_model(flags: Flags, own: OwnFlags) -> Flag | None:
    """The model may end a flag's several values. A key must never be taken for it, and sent to the hub."""
    lists = [flag for flag in flags if nargs(flag, own) == "+" and len(flag.values) > 1]
    likely = [flag for flag in lists if _ends_in_a_model(flag)]
    likely = likely or [flag for flag in lists if flag.name == "served-model-name"]
    if len(likely) == 1:
        return likely[0]
    if unclear := likely or [flag for flag in lists if flag.name == "api-key"]:
        raise UsageError(f"MODEL cannot be told from the values of {unclear[0].spelling}; put it first")
    return None


def _ends_in_a_model(flag: Flag) -> bool:
    # Unlike pathlib's, this `isdir` does not raise for a word that is too long for a path.
    return _MODEL.fullmatch(flag.values[-1]) is not None or isdir(flag.values[-1])  # noqa: PTH112


def _with_model_from(holder: Flag, flags: Flags) -> CommandLine:
    shortened = holder.first_values(len(holder.values) - 1)
    return CommandLine(holder.values[-1:], Flags(tuple(shortened if f is holder else f for f in flags)))
