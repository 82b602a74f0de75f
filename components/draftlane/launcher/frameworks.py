"""Translates `--speculate` and `--depth` into the flags of upstream Dynamo's workers. Pure.

They are those of SGLang 0.5.21 and TensorRT-LLM 1.3, which Dynamo 1.6 runs.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from draftlane.errors import UsageError
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method

_USUAL_DEPTH = 3

_SGLANG_METHODS = {
    Method.NGRAM: "NGRAM",
    Method.MTP: "NEXTN",
    Method.EAGLE3: "EAGLE3",
    Method.DFLASH: "DFLASH",
    Method.DSPARK: "DSPARK",
    Method.DRAFT: "STANDALONE",
}
_TRTLLM_METHODS = {
    Method.NGRAM: "NGram",
    Method.MTP: "MTP",
    Method.EAGLE3: "Eagle3",
    Method.DFLASH: "DFlash",
    Method.DRAFT: "Draft_Target",
}


@dataclass(frozen=True)
class Framework:
    package: str
    methods: Mapping[Method, str]
    to_flags: Callable[[Method, str | None, int | None], list[str]]
    """From the method, the drafter and the depth."""
    own_drafter_flags: tuple[str, ...]
    """An operator who gives one of these speaks for themselves, and gets no translation."""


def _sglang_flags(method: Method, drafter: str | None, depth: int | None) -> list[str]:
    flags = ["--speculative-algorithm", _SGLANG_METHODS[method]]
    if drafter:
        flags += ["--speculative-draft-model-path", drafter]
    if method.drafts_blocks and depth is None:
        return flags  # SGLang reads the block size from the drafter.
    depth = depth or _USUAL_DEPTH
    if method is Method.DSPARK:  # Only this flag overrules the drafter's own.
        return [*flags, "--speculative-dspark-block-size", str(depth)]
    if method is Method.NGRAM:  # A chain, where it would draft a tree.
        flags += ["--speculative-num-steps", str(depth), "--speculative-ngram-max-bfs-breadth", "1"]
    elif not method.drafts_blocks:
        flags += ["--speculative-num-steps", str(depth), "--speculative-eagle-topk", "1"]
    return [*flags, "--speculative-num-draft-tokens", str(depth + 1)]  # It counts the target's own token.


def _trtllm_flags(method: Method, drafter: str | None, depth: int | None) -> list[str]:
    config: dict[str, Any] = {
        "decoding_type": _TRTLLM_METHODS[method],
        "max_draft_len": depth or _USUAL_DEPTH,
    }
    if drafter:
        config["speculative_model"] = drafter
    arguments: dict[str, Any] = {"speculative_config": config}
    if method is Method.NGRAM:
        config["is_public_pool"] = False  # Or one tenant's text would be drafted for another.
        arguments["disable_overlap_scheduler"] = True
    else:
        config["enable_penalty"] = True  # Or it refuses requests with a penalty.
    return ["--override-engine-args", json.dumps(arguments)]


FRAMEWORKS = {
    "sglang": Framework("sglang", _SGLANG_METHODS, _sglang_flags, ("--speculative-algorithm", "--config")),
    "trtllm": Framework(
        "tensorrt_llm",
        _TRTLLM_METHODS,
        _trtllm_flags,
        ("--override-engine-args", "--extra-engine-args", "--trtllm"),
    ),
}


def drafter_flags(name: str, requested: SpeculativeArgs) -> list[str]:
    framework = FRAMEWORKS[name]
    if not isinstance(requested.method, Method):
        return []
    return framework.to_flags(requested.method, requested.drafter, requested.depth)


def read_speculate(name: str, speculate: str, depth: str) -> SpeculativeArgs:
    """`depth` is empty if it was not given. Depth 0 is no drafter, since nothing could raise it later."""
    if depth and not (depth.isascii() and depth.isdecimal()):
        raise UsageError(f"--depth is '{depth}', and {name} has no governor; give a whole number, or drop it")
    method = speculate.partition(":")[0]
    if speculate == "off":
        return SpeculativeArgs("off").with_depths(int(depth or 0), None)
    known = FRAMEWORKS[name].methods
    if method not in known:
        raise UsageError(f"--speculate is '{speculate}'; with {name}, use off or one of {', '.join(known)}")
    requested = SpeculativeArgs.from_speculate(Method(method), speculate)
    if depth and int(depth) == 0:
        return SpeculativeArgs("off")
    return requested.with_depths(int(depth) if depth else None, None)
