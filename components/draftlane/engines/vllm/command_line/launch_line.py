"""Puts a command line that was written for `vllm serve` into a form that argparse reads the same way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.flags import is_flag, split_spelling
from draftlane.errors import UsageError

Nargs = int | str | None
"""As in argparse: 0 for a switch, None for one value, `?` or `+`."""


def spelt_out(words: Sequence[str], own: Mapping[str, Nargs]) -> list[str]:
    """Completes vLLM's abbreviations, and writes the command's `own` flags with hyphens."""
    return [_spelt_out(word, own) if is_flag(word) else word for word in words]


def model_first(words: Sequence[str], own: Mapping[str, Nargs], is_optional: bool = False) -> list[str]:
    """vLLM takes the model anywhere, or as `--model`. Argparse would take the value of any flag for it."""
    groups = _Group.split(words, own)
    positional = [group for group in groups if group.flag is None]
    named = [group for group in groups if group.flag == "--model"]
    if positional and named:
        raise UsageError(f"the model is named twice, first as {positional[0].words[0]}; drop --model")
    if named:
        model = named[-1].words[-1].removeprefix("--model=")
        if is_flag(model):
            raise UsageError("--model needs a value")
        return [model, *_joined([group for group in groups if group.flag != "--model"])]
    if positional:
        groups.remove(positional[0])
        return [*positional[0].words, *_joined(groups)]
    if is_optional:
        return ["", *words]
    lists = [group for group in groups if group.nargs == "+" and len(group.words) > 2]
    if lists:  # As in `--served-model-name NAME MODEL`.
        return [lists[-1].words.pop(), *_joined(groups)]
    return list(words)


def _spelt_out(word: str, own: Mapping[str, Nargs]) -> str:
    spelling, rest = split_spelling(word)
    completed = spelling if spelling in own else all_flags().complete(spelling)
    spec = all_flags().by_spelling.get(completed)
    if spec and completed in spec.negations and f"--no-{spec.name}" in own:
        completed = f"--no-{spec.name}"
    if completed in own or completed != spelling or completed == "--model":
        return completed + rest
    return word


@dataclass
class _Group:
    """A flag with its values, or else one positional argument."""

    flag: str | None
    nargs: Nargs
    words: list[str]

    @classmethod
    def split(cls, words: Sequence[str], own: Mapping[str, Nargs]) -> list[Self]:
        groups: list[Self] = []
        for word in words:
            if is_flag(word):
                flag = split_spelling(word)[0]
                groups.append(cls(flag, 0 if "=" in word else _nargs(flag, own), [word]))
            elif groups and groups[-1].takes_another_value():
                groups[-1].words.append(word)
            else:
                groups.append(cls(None, 0, [word]))
        return groups

    def takes_another_value(self) -> bool:
        return self.nargs in ("+", "*") or (self.nargs != 0 and len(self.words) == 1)


def _nargs(flag: str, own: Mapping[str, Nargs]) -> Nargs:
    if flag in own:
        return own[flag]
    spec = all_flags().by_spelling.get(flag)
    if spec is None:
        return 0 if flag in ("-O0", "-O1", "-O2", "-O3") else "?"
    return 0 if spec.type is None else spec.nargs


def _joined(groups: Sequence[_Group]) -> list[str]:
    return [word for group in groups for word in group.words]
