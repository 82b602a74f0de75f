"""Answers the same prompts with and without the drafter, one engine at a time, and compares the answers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from draftlane.speculation.governor.modes import Mode
from draftlane.tuning.compare import Answer
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import LaneHandle, only_lane
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.server import Launch, serving
from draftlane.tuning.verdict import Round, Verdict

log = logging.getLogger(__name__)

DEEPEST_PIN = 8
"""A lookup drafter's ceiling is far higher, and a whole run at it is slow."""


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    max_tokens: int
    batch_size: int


async def verify(speculating: Launch, plain: Launch, workload: Workload, tolerance: float) -> Verdict:
    batch = min(workload.batch_size, len(workload.prompts))
    loads = sorted({1, batch})
    # The drafter goes first: it is the likelier to fail.
    log.info("Starting %s with the drafter", speculating.model)
    async with serving(speculating) as client:
        lane = await only_lane(client)
        governor = lane.status.workers[0].governor
        assert governor is not None
        depth = f"{governor.depth:g}" if governor.mode != Mode.ASIDE else "vLLM's"
        drafted = {}
        if governor.mode in (Mode.PER_REQUEST, Mode.UNIFORM):
            drafted["auto", batch] = await _answers(lane, workload, batch)
            # Left to itself, the governor may never draft, and would then prove nothing.
            pinned = min(governor.ceiling, DEEPEST_PIN)
            await lane.set_depth(pinned)
            depth = str(pinned)
        for at_once in loads:
            drafted[depth, at_once] = await _answers(lane, workload, at_once)

    log.info("Starting %s without it", plain.model)
    async with serving(plain) as client:
        plain_lane = await only_lane(client)
        reference = {at_once: await _answers(plain_lane, workload, at_once) for at_once in loads}

    def judged(depth: str | None, at_once: int, expected: list[Answer], got: list[Answer]) -> Round:
        return Round.of(depth, at_once, workload.prompts, expected, got, tolerance)

    rounds = [judged(depth, at_once, reference[at_once], got) for (depth, at_once), got in drafted.items()]
    control = judged(None, batch, reference[1], reference[batch]) if batch > 1 else None
    return Verdict(
        speculating.model, lane.status.method or "", lane.status.drafter, tolerance, tuple(rounds), control
    )


async def _answers(lane: LaneHandle, workload: Workload, at_once: int) -> list[Answer]:
    log.info("Answering %d prompts, %d at a time", len(workload.prompts), at_once)
    return await answer_greedily(
        lane.client, lane.status.model, workload.prompts, workload.max_tokens, at_once
    )
