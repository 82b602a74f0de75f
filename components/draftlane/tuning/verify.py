"""Answers the same prompts with and without the drafter, one engine at a time, and compares the answers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from draftlane.engines.backends import get_backend
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.config import EngineConfig
from draftlane.speculation.governor.modes import Mode
from draftlane.tuning.child_server import IDLE_TOOL_PARSER, refuse_frontend_flags, serving_lane
from draftlane.tuning.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, Answer
from draftlane.tuning.context_fit import prompts_that_fit
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.verdict import Round, Verdict

log = logging.getLogger(__name__)

DEEPEST_PIN = 8
"""A lookup drafter's ceiling is far higher, and a whole run at it is slow."""


@dataclass(frozen=True)
class VerifyArgs:
    engine: EngineArgs
    prompts: Sequence[Prompt]
    max_tokens: int
    concurrency: int
    tolerance: float | None = None
    """In nats. None: what the model's precision calls for."""


async def verify(args: VerifyArgs) -> Verdict:
    config = _plan(args.engine)
    speculating, plain = server_args(args.engine, args.prompts, config)

    # The drafter goes first: it is the likelier to fail.
    log.info("Starting %s with the drafter", speculating.model)
    async with serving_lane(speculating) as lane:
        args = replace(args, prompts=await prompts_that_fit(lane, args.prompts, args.max_tokens))
        batch = min(args.concurrency, len(args.prompts))
        drafted = await _answer_with_drafts(lane, args, batch)

    log.info("Starting %s without it", plain.model)
    async with serving_lane(plain, **config.env) as plain_lane:
        reference = {load: await _answer(plain_lane, args, load) for load in sorted({1, batch})}

    tolerance = default_tolerance(config) if args.tolerance is None else args.tolerance
    rounds = tuple(
        Round.of(depth, load, args.prompts, reference[load], answers, tolerance)
        for (depth, load), answers in drafted.items()
    )
    control = None
    if batch > 1:
        control = Round.of(None, batch, args.prompts, reference[1], reference[batch], tolerance)
    return Verdict(plain.model, str(lane.status.method), lane.status.drafter, tolerance, rounds, control)


def _plan(engine: EngineArgs) -> EngineConfig:
    refuse_frontend_flags(engine.engine_flags)
    config = get_backend(engine.engine).plan(engine)
    if config.speculation is None or config.depth == 0:
        raise UsageError(
            "Nothing would be drafted, so there is nothing to verify. See --speculate and --depth."
        )
    log.info("%s", config.why)
    return config


def server_args(
    engine: EngineArgs, prompts: Sequence[Prompt], config: EngineConfig
) -> tuple[EngineArgs, EngineArgs]:
    """With the drafter, and without it."""
    has_tools = any(prompt.tools for prompt in prompts)
    no_parser = IDLE_TOOL_PARSER if has_tools else "none"
    # A parser would hold tokens back from the comparison, so a recipe's is not used.
    speculating = replace(
        engine,
        tool_call_parser=engine.tool_call_parser or no_parser,
        reasoning_parser=engine.reasoning_parser or "none",
    )
    # The plan's flags and environment go to both, so that a recipe's settings are not what gets compared.
    return speculating, replace(speculating.without_drafter(), engine_flags=config.engine_flags)


def default_tolerance(config: EngineConfig) -> float:
    if config.engine_flags.text("dtype") in ("float32", "float"):
        return FLOAT32_TOLERANCE
    return HALF_TOLERANCE


async def _answer_with_drafts(
    lane: LaneHandle, args: VerifyArgs, batch: int
) -> dict[tuple[str, int], list[Answer]]:
    """By depth and concurrency. A drafter's memory is left on: good drafts in later rounds test more."""
    governor = lane.status.workers[0].governor
    assert governor is not None
    depth = "vLLM's" if governor.mode == Mode.ASIDE else f"{governor.depth:g}"
    answers = {}
    if governor.mode in (Mode.PER_REQUEST, Mode.UNIFORM):
        answers["auto", batch] = await _answer(lane, args, batch)
        # Left to itself, the governor may never draft, and would then prove nothing.
        pinned = min(governor.ceiling, DEEPEST_PIN)
        await lane.set_depth(pinned)
        depth = str(pinned)
    for load in sorted({1, batch}):
        answers[depth, load] = await _answer(lane, args, load)
    return answers


async def _answer(lane: LaneHandle, args: VerifyArgs, concurrency: int) -> list[Answer]:
    log.info("Answering %d prompts, %d at a time", len(args.prompts), concurrency)
    return await answer_greedily(lane, args.prompts, args.max_tokens, concurrency)
