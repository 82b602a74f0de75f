"""Tiny targets and drafters that vLLM loads, written in milliseconds with no training and no download.

A random drafter is never accepted, so these are constructed. Every target recites the alphabet, and its
attention layers, which are random, make it jump to another letter now and then. Where it jumps
depends on the whole context, so a wrong entry in the KV cache changes the text. Every drafter recites the
alphabet and never sees a jump coming. Targets write only letters and spaces, and never end a text.

    pair = write_pair("eagle3", tmp_path)
    with serve(pair.target, "--speculate", pair.speculate, env=pair.env) as server: ...
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import runner_v2
from tests.support.checkpoints import drafters, targets

METHODS = ("ngram", "suffix", "draft", "eagle3", "dflash", "dspark", "native_mtp", "gemma4_mtp")


@dataclass(frozen=True)
class Pair:
    target: str
    speculate: str
    """The value for `--speculate`."""
    drafter: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    """What the engine's environment needs to run this method on a CPU."""


def write_pair(method: str, root: Path) -> Pair:
    """Writes under `root` the checkpoints for one of `METHODS`. The weights are the same every time."""
    match method:
        case "ngram" | "suffix":
            return Pair(targets.llama(root), method)
        case "native_mtp":
            return Pair(targets.mimo(root), "mtp")
        case "gemma4_mtp":
            drafter = drafters.gemma4_assistant(root)
            return Pair(targets.gemma4(root), f"mtp:{drafter}", drafter)
        case "draft" | "eagle3" | "dflash" | "dspark":
            drafter = getattr(drafters, method)(root)
            env = runner_v2.environment() if method == "dspark" else {}
            return Pair(targets.llama(root), f"{method}:{drafter}", drafter, env)
    raise ValueError(f"{method!r} is not one of {', '.join(METHODS)}")
