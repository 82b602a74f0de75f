"""Turns the engine flags of a measuring command into the servers that it starts."""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial

import psutil

from draftlane.cli import engine_options
from draftlane.errors import DraftlaneError, UsageError
from draftlane.speculation.choice import candidates
from draftlane.speculation.hardware import GIB, Hardware
from draftlane.speculation.methods import Method, Speculation
from draftlane.speculation.planning.flags import VllmFlags
from draftlane.speculation.planning.memory import weights_per_device
from draftlane.tuning.server import Launch
from draftlane.tuning.sweep.design import Depth
from draftlane.tuning.sweep.engines import Contender, launched

log = logging.getLogger(__name__)

# Otherwise it would draft each answer from the same answer of an earlier trial.
_FORGETFUL_SUFFIX = json.dumps({"method": "suffix", "suffix_decoding_max_cached_requests": 0})


def contenders(
    args: argparse.Namespace, vllm_flags: list[str], asked: Sequence[str], deepest: int | None
) -> tuple[list[Contender], bool]:
    """The baseline and each drafter, and whether they can all be loaded at once."""
    engine_options.refuse_frontend_flags(vllm_flags)
    if any(
        name in VllmFlags.parse(vllm_flags) for name in ("speculative-config", "spec-method", "spec-model")
    ):
        raise UsageError("The baseline would get that drafter too. Give its JSON to --speculate.")
    shared = [*engine_options.as_flags(args), *vllm_flags]
    is_simulated = VllmFlags.parse(vllm_flags).text("engine") == "sim"
    plain = None if is_simulated else engine_options.review_from(_with(args, "off"), vllm_flags).setup
    usual = [":".join(filter(None, each[:2])) for each in candidates(plain)] if plain else ["ngram"]

    found = [_contender(args.model, "off", None, shared)]
    for speculate in dict.fromkeys(asked or usual):
        try:
            speculation = _speculation(_with(args, speculate), vllm_flags, is_simulated)
            if speculation and deepest and deepest > speculation.max_depth and not args.max_depth:
                speculation = _speculation(_with(args, speculate, deepest), vllm_flags, is_simulated)
        except DraftlaneError as error:
            if asked:
                raise
            log.warning("Leaving out %s: %s", speculate, error)
        else:
            found += [_contender(args.model, speculate, speculation, shared)] if speculation else []
    if plain is None or plain.hardware is not Hardware.CPU:
        return found, is_simulated
    memory = psutil.virtual_memory()
    each = (
        2 * (weights_per_device(plain) or memory.total) + memory.total // 8 + GIB
    )  # Weights, KV and Python.
    return found, len(found) * each < memory.available


def _with(args: argparse.Namespace, speculate: str, max_depth: int | None = None) -> argparse.Namespace:
    is_json = speculate.lstrip().startswith("{")
    drafter = {
        "speculate": None if is_json else speculate,
        "speculative_config": speculate if is_json else None,
    }
    ceiling = None if speculate == "off" else max_depth or args.max_depth
    return argparse.Namespace(**vars(args) | drafter | {"depth": None, "max_depth": ceiling})


def _speculation(args: argparse.Namespace, vllm_flags: list[str], is_simulated: bool) -> Speculation | None:
    if is_simulated:
        return engine_options.speculation_from(args)[0]
    return engine_options.plan_from(args, vllm_flags).speculation


def _contender(model: str, speculate: str, speculation: Speculation | None, shared: list[str]) -> Contender:
    flags = ["--speculative-config" if speculate.lstrip().startswith("{") else "--speculate", speculate]
    ceiling = ["--max-depth", str(speculation.max_depth)] if speculation else []
    measured = ["--speculative-config", _FORGETFUL_SUFFIX] if speculate == Method.SUFFIX else flags

    def command(depth: Depth | None) -> list[str]:
        setting = ceiling if depth in ("auto", None) else ["--depth", str(depth)]
        return ["draftlane", "serve", model, *flags, *setting, *shared]

    launch = Launch(model, [*measured, *ceiling, *shared])
    return Contender(
        speculate, speculation.max_depth if speculation else 0, partial(launched, launch), command
    )
