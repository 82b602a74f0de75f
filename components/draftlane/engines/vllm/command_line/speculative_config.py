"""Reads the flags that choose a drafter, in Draftlane's spelling or vLLM's, and writes vLLM's config."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftlane.engines.vllm.command_line import server_flags
from draftlane.engines.vllm.command_line.speculative_options import unknown, validated
from draftlane.engines.vllm.plan import capabilities
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.flags import Flags, json_object
from draftlane.planning.speculative_args import NEEDS_DRAFTER, SpeculativeArgs
from draftlane.planning.spelling import suggest
from draftlane.speculation.methods import PLUGIN_METHOD, Method, Speculation

SUFFIX_MEMORY_KEYS = ("suffix_decoding_max_cached_requests", "suffix_decoding_corpus_tokens")
"""If either is 0, suffix decoding remembers no earlier answers."""
_SHORTHANDS = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}

_ALIASES = {"draft_model": Method.DRAFT, "[ngram]": Method.NGRAM, "ngram_gpu": Method.NGRAM}
_KINDS_OF_DFLASH = ("dflash2", "dspine", "lilicorr", "xpress")
"""vLLM runs each as `dflash`, and tells them apart by the checkpoint."""
_ENGINE_METHODS = sorted({name for release in capabilities.RELEASES for name in release.methods})


def to_vllm_config(speculation: Speculation) -> dict[str, Any]:
    config: dict[str, Any] = {"method": vllm_method(speculation.method)}
    if speculation.drafter is not None:
        config["model"] = speculation.drafter
    return {**config, **speculation.options, "num_speculative_tokens": speculation.max_depth}


def vllm_method(method: Method) -> str:
    return "draft_model" if method is Method.DRAFT else method.value


def read_speculative_args(args: EngineArgs, flags: Flags) -> SpeculativeArgs:
    """vLLM has four spellings of its speculative config: JSON, `-sc`, dotted keys and `--spec-*`."""
    config = flags.mapping("speculative-config")
    config |= {key: flags.text(name) for name, key in _SHORTHANDS.items() if name in flags}
    if args.speculative_config is not None:
        config = json_object("--speculative-config", args.speculative_config) | config
    has_config = args.speculative_config is not None or any(name in flags for name in server_flags.DRAFTER)

    if has_config and args.speculate is not None:
        raise UsageError("--speculate and --speculative-config both choose the drafter; drop one")
    is_open = args.skip_check or capabilities.may_take_more()
    if has_config:
        requested = from_vllm_config(_with_implied_subfolder(config, args.model), is_open)
    elif args.speculate is not None:
        requested = parse_speculate(args.speculate, is_open)
    else:
        requested = SpeculativeArgs()
    requested = requested.with_depths(args.depth, args.max_depth)
    if requested.method is Method.SUFFIX and not args.shares_all_memory:
        requested = _without_suffix_memory(requested)
    return requested.with_ngram_flags(args.ngram_memory, args.mix_ngram, args.ngram_state)


def _without_suffix_memory(requested: SpeculativeArgs) -> SpeculativeArgs:
    """vLLM has one memory for every tenant."""
    sizes = {key: requested.options[key] for key in SUFFIX_MEMORY_KEYS if key in requested.options}
    if sizes and 0 not in sizes.values():
        raise UsageError(
            f"{next(iter(sizes))} sizes a memory from which one user's answers are drafted for another; "
            "add --share-memory all to allow that, or drop it"
        )
    return replace(requested, options={**requested.options, SUFFIX_MEMORY_KEYS[0]: 0})


def _with_implied_subfolder(config: dict[str, Any], target: str) -> dict[str, Any]:
    """Told of no checkpoint, vLLM takes the one in the target's subfolder that has the method's name."""
    name = config.get("method")
    needs_one = name in (*NEEDS_DRAFTER, "draft_model") and not (
        config.get("model") or config.get("subfolder")
    )
    if needs_one and Path(target, str(name), "config.json").is_file():
        return config | {"subfolder": name}
    return config


def parse_speculate(value: str, is_open: bool = False) -> SpeculativeArgs:
    """METHOD or METHOD:DRAFTER. `is_open` leaves it to vLLM to judge a name that no known release has."""
    if value.strip().lower() == "off":
        return SpeculativeArgs("off")
    if value.strip().lower() == "auto":
        return SpeculativeArgs("auto")
    name = value.strip().partition(":")[0]
    if "/" in name:
        raise UsageError(f"--speculate {value} names no method; write it as in eagle3:{value}")
    return SpeculativeArgs.from_speculate(_method("--speculate", name, is_open), value.strip())


def from_vllm_config(config: Mapping[str, Any], is_open: bool = False) -> SpeculativeArgs:
    options = validated(config)
    if not is_open:
        for _, problem, fix in unknown(options):
            raise UsageError(f"{problem}; {fix}")
    name, drafter = options.pop("method", None), options.pop("model", None)
    max_depth = options.pop("num_speculative_tokens", None)
    if drafter in ("ngram", "[ngram]", "suffix"):
        name, drafter = name or drafter, None
    if name is None:
        if drafter is None:
            raise UsageError('--speculative-config needs a "method" or a "model"')
        return SpeculativeArgs("auto", drafter, max_depth, options=options, from_engine_config=True)
    is_ours = name == PLUGIN_METHOD
    method = Method.NGRAM if is_ours else _method("--speculative-config", name, is_open)
    if not method.has_weights and drafter:
        raise UsageError(f'--speculative-config: {method} loads no drafter; drop "model"')
    if "subfolder" in options and (drafter or not method.has_weights):
        raise UsageError('--speculative-config: "subfolder" stands for a "model" inside the target; drop one')
    if drafter is None and "subfolder" not in options and method in NEEDS_DRAFTER:
        raise UsageError(
            f'--speculative-config: {name} needs a "model", a hub name or a folder, or a "subfolder"'
        )
    return SpeculativeArgs(method, drafter, max_depth, options=options, from_engine_config=not is_ours)


def _method(flag: str, given: str, is_open: bool) -> Method:
    name = given.lower()
    known = [*(method.value for method in Method), *_ENGINE_METHODS]
    if name in known:
        return Method.named(name)
    if name in _ALIASES:
        return _ALIASES[name]
    if name in _KINDS_OF_DFLASH:
        return Method.DFLASH
    if name.endswith("_mtp"):  # vLLM's older names, one for each model family
        return Method.MTP
    fits_a_lanes_name = re.fullmatch(r"\w[\w.-]{0,56}", given, re.ASCII)
    if fits_a_lanes_name and (is_open or capabilities.has_plugins()):
        return Method.named(given)
    if flag == "--speculate":
        known += ["auto", "off"]
    raise UsageError(f"{flag}: unknown method {name!r}; {suggest(name, known)}")
