"""The servers that a sweep starts itself: one with no drafter, and one for each drafter."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import psutil

from draftlane.cluster.status import Depth
from draftlane.engines.backends import get_backend
from draftlane.engines.vllm.command_line import server_flags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import PreflightResult
from draftlane.planning.hardware import GIB, Hardware
from draftlane.speculation.methods import Speculation
from draftlane.tuning.child_server import IDLE_TOOL_PARSER, refuse_frontend_flags, serving_lane
from draftlane.tuning.sweep.run import BenchmarkTarget, SweepConfig

log = logging.getLogger(__name__)

MIXED = "--mix-ngram"
"""The `variant` of a model drafter that has the n-gram drafter beside it."""


def launched_targets(
    engine: EngineArgs, drafters: Sequence[str], config: SweepConfig, *, as_served: bool = False
) -> tuple[list[BenchmarkTarget], SweepConfig]:
    """The baseline and each drafter, and `config` with whether they can all be loaded at once.

    A drafter is a value of `--speculate`, or vLLM's JSON. With none, all that fit the model are taken.
    A model drafter is also measured with `--mix-ngram`, if `engine` has that or no drafter is named.
    With `as_served` it is measured only as `draftlane serve` would run it.
    """
    refuse_unshared_flags(engine)
    preflight = get_backend(engine.engine).check(engine.without_drafter())
    needs_parser = config.has_tools and preflight.config.tool_call_parser in (None, "none")
    parser = IDLE_TOOL_PARSER if needs_parser else engine.tool_call_parser
    deepest = max((depth for depth in config.depths if depth != "auto"), default=0)
    plain = engine.without_drafter()
    open_plain = partial(serving_lane, replace(plain, tool_call_parser=parser))
    targets = [BenchmarkTarget("off", 0, open_plain, partial(_serve_command, plain))]

    def add(args: EngineArgs) -> Speculation | None:
        """It is measured with flags that may differ from those of the command that is recommended for it."""
        planned = get_backend(args.engine).plan(args)
        speculation = planned.speculation
        if speculation is None:
            return None
        if speculation.mixes_ngram and not (args.mix_ngram or as_served):  # That is a target of its own.
            return add(replace(args, mix_ngram=False))
        if speculation.max_depth < deepest and args.max_depth is None:
            return add(replace(args, max_depth=deepest))
        measured = replace(args, tool_call_parser=parser)
        if speculation.ngram and not config.recorded:
            # A sweep repeats its prompts, and a drafter must not draft each answer from an earlier trial's.
            measured = replace(measured, ngram_memory=0)
        variant = MIXED if speculation.mixes_ngram else ""
        target = BenchmarkTarget(
            name=f"{args.speculate or args.speculative_config} {variant}".strip(),
            ceiling=speculation.max_depth,
            open=partial(serving_lane, measured),
            command=partial(_serve_command, args),
            context_length=planned.drafter_context,
            variant=variant,
        )
        targets.append(target)
        return speculation

    for drafter in dict.fromkeys(drafters or preflight.candidates):
        args = _with_drafter(engine, drafter)
        with _left_out_on_error(drafter, is_required=bool(drafters)):
            speculation = add(args)
            if speculation and speculation.method.has_weights and (engine.mix_ngram or not drafters):
                with _left_out_on_error(f"{drafter} {MIXED}", is_required=bool(drafters)):
                    add(replace(args, mix_ngram=True))
    if engine.mix_ngram and not any(target.variant for target in targets):
        raise UsageError("No model drafter here can take --mix-ngram. Name one with --speculate, or drop it.")
    side_by_side = engine.engine == "sim" or _fit_together(len(targets), preflight)
    return targets, replace(config, side_by_side=side_by_side)


def refuse_unshared_flags(engine: EngineArgs) -> None:
    """Those that cannot go to every server."""
    refuse_frontend_flags(engine.engine_flags)
    flags = engine.engine_flags
    for name in ("ngram-memory", "mix-ngram"):
        if name in flags:
            raise UsageError(f"This command does not measure --{name}; drop it until you serve.")
    for name in server_flags.DRAFTER:
        if name in flags:
            raise UsageError(
                f"--{name} would give the baseline a drafter too. `tune` takes its JSON as --speculate."
            )


@contextmanager
def _left_out_on_error(name: str, is_required: bool) -> Iterator[None]:
    try:
        yield
    except DraftlaneError as error:
        if is_required:
            raise
        log.warning("Leaving out %s: %s", name, error)


def _with_drafter(engine: EngineArgs, drafter: str) -> EngineArgs:
    if drafter == "off":
        return engine.without_drafter()
    if drafter.lstrip().startswith("{"):
        return replace(engine, speculative_config=drafter, mix_ngram=None)
    return replace(engine, speculate=drafter, mix_ngram=None)


def _serve_command(args: EngineArgs, depth: Depth | None) -> list[str]:
    if isinstance(depth, int):
        args = replace(args, depth=depth, max_depth=None)
    return ["draftlane", "serve", args.model, *args.to_flags()]


def _fit_together(servers: int, preflight: PreflightResult) -> bool:
    """Only on a CPU. On a GPU, vLLM takes all the memory that there is."""
    if preflight.config.hardware is not Hardware.CPU or not preflight.weight_bytes_per_device:
        return False
    memory = psutil.virtual_memory()
    weights_in_float32 = 2 * preflight.weight_bytes_per_device
    kv_cache = memory.total // 8
    return servers * (weights_in_float32 + kv_cache + GIB) < memory.available
