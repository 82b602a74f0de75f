"""Writes down the flags of the installed `vllm serve`, so that `check` and dry runs need not import it.

python dev/flag_table.py    # after each change of vLLM's version
"""

import argparse
import inspect
import json
import sys
from pathlib import Path

from draftlane.engines.vllm import environment

TABLES = Path(__file__).parents[1] / "components/draftlane/engines/vllm/command_line/flag_tables"
VALUE_TYPES = {
    "int": "int",
    "float": "float",
    "human_readable_int": "size",
    "human_readable_int_or_auto": "size or auto",
    "loads": "json",
    "parse_dataclass": "config",
}
"""By the name of the function that reads the value. Any other value is text."""
BOUNDS = ("gt", "ge", "lt", "le")
BY_PLATFORM = {"mm_processor_device"}
"""Their choices depend on the hardware."""


def describe(parser):
    """An entry for each flag, with the fields of `FlagSpec` that are not at their defaults."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    engine = AsyncEngineArgs.add_cli_args(type(parser)(add_help=False))._option_string_actions
    spellings = {}
    for spelling, action in parser._option_string_actions.items():
        spellings.setdefault(action, []).append(spelling)
    groups = {action: group.title for group in parser._action_groups for action in group._group_actions}
    table = {}
    for action, names in spellings.items():
        name = next(name for name in names if name.startswith("--"))
        negations = [each for each in names if _turns_off(parser, action, each)]
        entry = {
            "aliases": [each for each in names if each != name and each not in negations],
            "negations": negations,
            "server": name not in engine,
            **_describe_value(action),
            **_describe_field(action, groups[action]),
        }
        table[name.removeprefix("--")] = {key: value for key, value in entry.items() if value}
    return dict(sorted(table.items()))


def _turns_off(parser, action, spelling):
    if not isinstance(action, argparse.BooleanOptionalAction):
        return False
    result = argparse.Namespace()
    action(parser, result, None, spelling)
    return not getattr(result, action.dest)


def _describe_value(action):
    if action.nargs == 0:
        return {}
    read, nullable = action.type or str, False
    while inspect.isfunction(read) and "return_type" in read.__code__.co_freevars:
        nullable = nullable or read.__name__ == "_optional_type"
        read = inspect.getclosurevars(read).nonlocals["return_type"]
    keys, choices = [], []
    is_name = read.__name__ == "<lambda>" and action.choices and read("A-b") == "a_b"
    if (is_name or read in (str, int)) and action.dest not in BY_PLATFORM:
        choices = sorted(str(choice) for choice in action.choices or () if choice is not None)
    if read.__name__ == "parse_dataclass":
        (config,) = read.__defaults__
        if getattr(config, "__pydantic_config__", {}).get("extra") == "forbid":
            keys = sorted(config.__pydantic_fields__)
    return {
        "type": "name" if is_name else VALUE_TYPES.get(read.__name__, "text"),
        "nargs": action.nargs,
        "nullable": nullable,
        "choices": choices,
        "keys": keys,
    }


def _describe_field(action, group):
    """A flag's group is named after the config class that checks its value."""
    from vllm import config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if action.dest == "attention_backend":
        return {"members": ["AUTO", *sorted(AttentionBackendEnum.__members__)]}
    fields = getattr(getattr(config, group, None), "__pydantic_fields__", {})
    if action.dest not in fields or _describe_value(action).get("type") not in ("int", "float"):
        return {}
    limits = fields[action.dest].metadata
    return {
        "bounds": {kind: getattr(each, kind) for each in limits for kind in BOUNDS if hasattr(each, kind)}
    }


def main():
    """Takes another folder as its argument."""
    environment.prepare({})
    import vllm

    from draftlane.engines.vllm.command_line.serve_parser import serve_parser

    folder = Path(sys.argv[1]) if sys.argv[1:] else TABLES
    path = folder / "{}.{}.json".format(*vllm.__version__.split("."))
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in describe(serve_parser()).items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {len(lines)} flags to {path}")


if __name__ == "__main__":
    main()
