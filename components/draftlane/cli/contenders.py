"""Turns the engine flags of a measuring command into the servers that it starts."""

import argparse
import json
import logging
from collections.abc import Sequence
from functools import partial

import psutil

from draftlane.cli import engine_options
from draftlane.engines.backends import get_backend
from draftlane.engines.vllm.backend import VllmBackend
from draftlane.engines.vllm.context import CheckContext
from draftlane.engines.vllm.flags import VllmFlags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.config import PreflightResult
from draftlane.planning.hardware import GIB, Hardware
from draftlane.speculation.methods import Method
from draftlane.tuning.server import Launch
from draftlane.tuning.sweep.design import Depth
from draftlane.tuning.sweep.engines import BenchmarkTarget, launched

log = logging.getLogger(__name__)


def contenders(
    args: argparse.Namespace, vllm_flags: list[str], asked: Sequence[str], deepest: int | None
) -> tuple[list[BenchmarkTarget], bool]:
    """The baseline and each drafter, and whether they can all be loaded at once."""
    _refuse_unshared(vllm_flags)
    target = engine_options.target_args(args, vllm_flags)
    shared = [*target.target_flags(), *target.engine_flags]
    plain = get_backend(target.engine).check(target.without_drafter())

    found = [_contender(_with(args, "off"), 0, shared)]
    for speculate in dict.fromkeys(asked or plain.candidates):
        own = _with(args, speculate)
        try:
            ceiling = _ceiling(own, vllm_flags)
            if 0 < ceiling < (deepest or 0) and not own.max_depth:
                own.max_depth = deepest
                ceiling = _ceiling(own, vllm_flags)
        except DraftlaneError as error:
            if asked:
                raise
            log.warning("Leaving out %s: %s", speculate, error)
        else:
            found += [_contender(own, ceiling, shared)] if ceiling else []
    if target.engine == "sim" or plain.config.hardware is not Hardware.CPU:
        return found, target.engine == "sim"
    memory = psutil.virtual_memory()
    weights, cache, python = 2 * (plain.weight_bytes_per_device or memory.total), memory.total // 8, GIB
    return found, len(found) * (weights + cache + python) < memory.available


def baseline(args: argparse.Namespace, vllm_flags: list[str]) -> tuple[PreflightResult, CheckContext]:
    """The target as it would be served without a drafter."""
    _refuse_unshared(vllm_flags)
    return VllmBackend().inspect(engine_options.target_args(args, vllm_flags).without_drafter())


def _refuse_unshared(vllm_flags: list[str]) -> None:
    engine_options.refuse_frontend_flags(vllm_flags)
    flags = VllmFlags.parse(vllm_flags)
    for name in ("speculative-config", "spec-method", "spec-model"):
        if name in flags:
            raise UsageError(
                f"--{name} would give the baseline a drafter too. `tune` takes its JSON as --speculate."
            )


def _with(args: argparse.Namespace, speculate: str) -> argparse.Namespace:
    """The arguments as `draftlane serve` would have parsed them for this drafter."""
    own = argparse.Namespace(**vars(args) | dict.fromkeys(("speculate", "speculative_config", "depth")))
    setattr(own, "speculative_config" if speculate.lstrip().startswith("{") else "speculate", speculate)
    own.max_depth = None if speculate == "off" else args.max_depth
    return own


def _ceiling(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    engine_args = engine_options.engine_args(args, vllm_flags)
    speculation = get_backend(engine_args.engine).plan(engine_args).speculation
    return speculation.max_depth if speculation else 0


def _contender(args: argparse.Namespace, ceiling: int, shared: list[str]) -> BenchmarkTarget:
    flags = (
        ["--speculate", args.speculate]
        if args.speculate
        else ["--speculative-config", args.speculative_config]
    )
    config = json.loads(args.speculative_config) if args.speculative_config else {"method": args.speculate}
    measured = flags
    if config.get("method") == Method.SUFFIX:  # Or it would draft each answer from an earlier trial's.
        measured = ["--speculative-config", json.dumps(config | {"suffix_decoding_max_cached_requests": 0})]
    limit = ["--max-depth", str(args.max_depth)] if args.max_depth else []

    def command(depth: Depth | None) -> list[str]:
        setting = limit if depth in ("auto", None) else ["--depth", str(depth)]
        return ["draftlane", "serve", args.model, *flags, *setting, *shared]

    return BenchmarkTarget(
        flags[1], ceiling, partial(launched, Launch(args.model, [*measured, *limit, *shared])), command
    )
