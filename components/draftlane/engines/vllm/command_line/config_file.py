"""`--config FILE.yaml`, which holds flags in the form that `vllm serve` reads."""

import json
from pathlib import Path
from typing import Any

from draftlane.engines.vllm.command_line.flag_table import all_flags
from draftlane.engines.vllm.command_line.reader import OwnFlags, read_flags
from draftlane.errors import UsageError
from draftlane.planning.flags import Flags

_EXAMPLE = "write one flag to a line, as in `max-model-len: 8192`"


def with_config_file(flags: Flags, own: OwnFlags) -> Flags:
    """Puts the file's flags first, so that the command line wins."""
    if len(flags.only("config")) > 1:
        raise UsageError("--config is given twice; merge the files")
    name = flags.text("config")
    if name is None:
        return flags
    path = Path(name)
    words = [word for key, value in _read(path).items() for word in _flag(path, key, value)]
    return read_flags(words, own) + flags.without("config")


def _read(path: Path) -> dict[str, Any]:
    import yaml  # Not in the standard library, which is all that the launcher may have before setup.

    try:
        settings = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read --config {path}: {error.strerror}; check the path") from None
    except yaml.MarkedYAMLError as error:  # Its own text would quote the line, which may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}, is not YAML ({error.problem}); {_EXAMPLE}") from None
    except yaml.YAMLError:
        raise UsageError(f"{path} is not text in UTF-8; save it as that") from None
    except ValueError as error:
        raise UsageError(f"{path} has a value that YAML cannot read ({error}); put it in quotes") from None
    if not isinstance(settings, dict):
        raise UsageError(f"{path} holds no flags; {_EXAMPLE}")
    return {str(key).lstrip("-"): value for key, value in settings.items()}


def _flag(path: Path, key: str, value: Any) -> list[str]:
    name, dot, keys = key.partition(".")
    flag = f"--{name.replace('_', '-')}{dot}{keys}"
    spec = all_flags().by_spelling.get(flag)
    if flag == "--config":
        raise UsageError(f"{path} names another config file; merge them")
    if value is None:
        if spec and spec.nullable:
            return []
        raise UsageError(f"{path}: {key} has no value; give one, or remove the line")
    if isinstance(value, bool) and not keys:
        if flag == "--speculate" and not value:  # YAML reads `off` as false.
            return ["--speculate=off"]
        if value:
            return [flag]
        is_switch_with_negation = spec is not None and spec.negations and flag not in spec.negations
        return [f"--no-{flag[2:]}"] if is_switch_with_negation else []
    if isinstance(value, list) and not keys and not (spec and spec.type == "json"):
        return [flag, *map(_text, value)] if value else []
    return [f"{flag}={_text(value)}"]


def _text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)
