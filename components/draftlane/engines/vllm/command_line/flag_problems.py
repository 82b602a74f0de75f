"""What vLLM would refuse in a command line, told from the table of its flags."""

import json
import operator
import re
from collections.abc import Callable
from difflib import get_close_matches

from draftlane.engines.vllm.command_line.flag_table import FlagSpec, FlagTable, all_flags
from draftlane.planning.finding import Finding, Findings, error, warning
from draftlane.planning.flags import Flag, Flags, expand_sizes
from draftlane.planning.spelling import suggest

_OURS = (
    "--speculate",
    "--depth",
    "--max-depth",
    "--ngram-memory",
    "--ngram-state",
    "--share-memory",
    "--mix-ngram",
    "--no-mix-ngram",
    "--hardware",
    "--kv-offloading-dir",
)
_RETIRED = {
    "--disable-frontend-multiprocessing": "drop it",
    "--disable-log-requests": "drop it: requests are logged only with --enable-log-requests",
    "--disable-mm-preprocessor-cache": "use --mm-processor-cache-gb 0",
    "--enable-reasoning": "drop it: --reasoning-parser is enough",
    "--guided-decoding-backend": "use --structured-outputs-config.backend",
    "--max-seq-len-to-capture": "drop it",
    "--num-scheduler-steps": "drop it",
    "--num-speculative-tokens": "use --max-depth",
    "--rope-scaling": """use --hf-overrides '{"rope_parameters": ...}'""",
    "--speculative-model": "use --speculate METHOD:DRAFTER",
    "--swap-space": "drop it; --kv-offloading-size keeps KV in the host's memory",
    "--task": "drop it: Draftlane serves generation",
    "--use-v2-block-manager": "drop it",
}
"""Flags that older releases took, and that launch lines still carry."""
_SIZE = re.compile(r"-?\d+|\d+[KMGT]|\d+(\.\d+)?[kmgt]")
_BOUNDS = {
    "gt": (operator.gt, "above"),
    "ge": (operator.ge, "at least"),
    "lt": (operator.lt, "below"),
    "le": (operator.le, "at most"),
}
_QUOTE_IT = """JSON, quoted for the shell, as in '{"key": "value"}'"""


def _size(text: str) -> None:
    if not _SIZE.fullmatch(text.strip()):
        raise ValueError(text)


def _size_or_auto(text: str) -> None:
    if text.lower() != "auto":
        _size(text)


_READERS: dict[str | None, tuple[Callable[[str], object], str]] = {
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "size": (_size, "a whole number, or a size such as 8k, 1.5m or 4G"),
    "size or auto": (_size_or_auto, "auto, or a length such as 8192 or 8K"),
    "json": (json.loads, _QUOTE_IT),
    "config": (lambda text: json.loads(expand_sizes(text)), _QUOTE_IT),
    "text": (str, "text"),
    "name": (str, "a name"),
}


def flag_problems(flags: Flags, table: FlagTable, is_exact: bool = True) -> Findings:
    """`is_exact` is False for a release without a table of its own, which may take more."""
    for finding in list(parser_problems(flags, table)) or _config_problems(flags, table):
        yield finding if is_exact else warning(finding.field, finding.problem, finding.fix)


def parser_problems(flags: Flags, table: FlagTable) -> Findings:
    for flag in flags:
        spec = table.by_spelling.get(flag.spelling)
        finding = _unknown(flag, table) if spec is None else _wrong_value(flag, spec, flags)
        if finding is not None:
            yield finding


def _config_problems(flags: Flags, table: FlagTable) -> Findings:
    """What vLLM refuses once the line is parsed."""
    last = {flag.name: flag for flag in flags if flag.values and not flag.keys}
    for flag in last.values():
        spec, value = table.by_spelling[flag.spelling], flag.values[0]
        if spec.nullable and value in ("", "None"):
            continue
        if spec.members and value.upper() not in spec.members:
            yield error(flag.spelling, f"it is {value!r}", suggest(value.upper(), spec.members))
        if not all(_BOUNDS[kind][0](float(value), bound) for kind, bound in spec.bounds.items()):
            allowed = " and ".join(f"{_BOUNDS[kind][1]} {bound}" for kind, bound in spec.bounds.items())
            yield error(flag.spelling, f"it is {value}", f"give a number that is {allowed}")
    if flags.switch("enable-log-outputs") and not flags.switch("enable-log-requests"):
        yield error("--enable-log-outputs", "it adds to the log of requests", "add --enable-log-requests")


def _unknown(flag: Flag, table: FlagTable) -> Finding:
    spelling = flag.spelling
    longer = [each for each in table.by_spelling if each.startswith(spelling)]
    nearest = get_close_matches(spelling, [*table.by_spelling, *_OURS], n=1, cutoff=0.85)
    if spelling in _RETIRED:
        fix = _RETIRED[spelling]
    elif spelling in all_flags().by_spelling:
        fix = "it belongs to another release; drop it"
    elif len(longer) > 1:
        fix = f"write it out, as {longer[0]} or {longer[1]}"
    elif nearest:
        fix = f"did you mean {nearest[0]}?"
    else:
        fix = "drop it"
    return error(spelling, f"neither Draftlane nor vLLM {table.version} has this flag", fix)


def _wrong_value(flag: Flag, spec: FlagSpec, flags: Flags) -> Finding | None:
    name, values = flag.spelling, flag.values
    if spec.type is None:
        if not values and not flag.keys:
            return None
        off = f", or as {spec.negations[0]} to turn it off" if spec.negations else ""
        return error(name, "it takes no value", f"write it alone{off}")
    if not values:
        return None if spec.nargs == "?" else error(name, "it needs a value", "add one")
    if len(values) > 1 and (spec.nargs != "+" or flag.is_joined):
        problem = f"it takes one value, and has {len(values)}"
        return error(name, problem, "quote a value that has spaces, and name MODEL once")

    read, expected = _READERS[spec.type]
    for value in values:
        if flag.keys or (spec.nullable and value in ("", "None")):
            continue
        try:
            read(value)
        except ValueError:
            return error(name, f"it is {value!r}", f"give {expected}")
        choice = value.lower().replace("-", "_") if spec.type == "name" else value
        if spec.choices and choice not in spec.choices:
            return error(name, f"it is {value!r}", suggest(value, spec.choices))
    if flag.keys and spec.type not in ("json", "config", "text"):
        return error(name, "it has no keys", f"give {expected}, without a dot")
    if spec.keys and (flag.keys or values[0] not in ("", "None")):
        for key in flags.mapping(flag.name):
            if key not in spec.keys:
                return error(name, f"it has no key {key!r}", suggest(key, spec.keys))
    return None
