"""Reads words into `Flags` the way vLLM reads them, without importing vLLM. Nothing else parses a flag."""

import re
from collections.abc import Iterable, Mapping, Sequence

from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.errors import UsageError
from draftlane.planning.flags import Flag, Flags, split_spelling

OwnFlags = Mapping[str, int | str | None]
"""The spellings of a command's own flags, each with argparse's `nargs`. They go before vLLM's."""

_NONE: OwnFlags = {}
_FLAG = re.compile(r"--?[A-Za-z]")


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def read_flags(words: Iterable[str], own: OwnFlags = _NONE) -> Flags:
    """A flag gets all the words up to the next flag, even if it takes fewer."""
    groups: list[list[str]] = []
    for word in words:
        if is_flag(word) and not (groups and _is_value(word, groups[-1], own)):
            groups.append([word])
        elif groups:
            groups[-1].append(word)
        else:
            raise UsageError(f"'{word}' is not a flag; to serve that model, say --model {word}")
    return Flags(tuple(_read_flag(group, own) for group in groups))


def nargs(flag: Flag, own: OwnFlags) -> int | str | None:
    """As in argparse: 0 for a switch, None for one value, `?` or `+`."""
    spec = all_flags().by_spelling.get(flag.spelling)
    if flag.is_joined:
        return None
    if flag.spelling in own:
        return own[flag.spelling]
    if spec is None:
        return "?"
    return 0 if spec.type is None else spec.nargs


def _is_value(word: str, group: Sequence[str], own: OwnFlags) -> bool:
    """A key, for one, may begin with a dash."""
    if word.startswith("--") or len(group) > 1:
        return False
    flag, spelling = _read_flag(group, own), _read_flag([word], own).spelling
    is_known = spelling in own or spelling in all_flags().by_spelling
    return not is_known and not flag.values and nargs(flag, own) in (None, "+")


def _read_flag(tokens: Sequence[str], own: OwnFlags) -> Flag:
    first, *values = tokens
    spelling, rest = split_spelling(first)
    if spelling in own:
        tokens = (spelling + rest, *values)
    elif first[:2] in ("-O", *own):  # As in -O3, -O=3 and -oFILE.
        spelling, attached = first[:2], first[2:].removeprefix("=")
        rest = f"={attached}" if attached else ""
    if spelling == "-O":
        spelling = "--optimization-level"
    if spelling not in own:
        spelling = all_flags().complete(spelling)
    path, equals, joined = rest.partition("=")
    if equals:
        values.insert(0, joined)

    spec = all_flags().by_spelling.get(spelling)
    if spec is None:
        name, is_negation = spelling.lstrip("-").removeprefix("no-"), spelling.startswith("--no-")
    else:
        name, is_negation = spec.name, spelling in spec.negations
    if is_negation and f"--no-{name}" in own:
        spelling = f"--no-{name}"
    return Flag(name, spelling, tuple(tokens), tuple(values), tuple(path.split(".")[1:]), is_negation)
