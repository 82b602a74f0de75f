"""The checks of a server that drafts."""

import asyncio
import logging
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from draftlane.cluster.status import Depth
from draftlane.speculation.governor.modes import Mode
from draftlane.speculation.methods import Method
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.compare import Answer
from draftlane.tuning.greedy import answer_greedily
from draftlane.tuning.lanes import LaneHandle, only_lane
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.selftest.reference import SPEED_TRIALS, Reference, cached_on_repeat
from draftlane.tuning.selftest.result import Result, skipped
from draftlane.tuning.selftest.verdicts import acceptance, output
from draftlane.tuning.selftest.verdicts.speed import Speeds, speed
from draftlane.tuning.selftest.workload import SCHEMA_KEYS, WITH_SCHEMA, total_stats
from draftlane.tuning.verdict import Round

log = logging.getLogger(__name__)

_USUAL_DEPTH = 4
_PINS = (0, 2, 4, 8)
_SECONDS_AT_EACH_DEPTH = 0.1
_LEARNING_TRIALS = 2


class Depths:
    """Pins a lane's depth, where its engine allows that."""

    def __init__(self, lane: LaneHandle) -> None:
        governor = lane.status.workers[0].governor
        self._lane = lane
        self.can_change = governor is not None and governor.mode not in (Mode.FIXED, Mode.ASIDE)
        self.ceiling = governor.ceiling if governor else 0
        self.usual = min(_USUAL_DEPTH, self.ceiling)

    async def pin(self, depth: Depth) -> str:
        """Returns the depth's name for a report."""
        if not self.can_change:
            return "fixed" if self.ceiling else "0"
        await self._lane.set_depth(depth)
        return str(depth)


class DraftingChecks:
    def __init__(self, lane: LaneHandle, reference: Reference) -> None:
        self._lane, self._reference, self._workload = lane, reference, reference.workload
        self._depths = Depths(lane)

    async def greedy(self) -> Result:
        rounds, _ = await self._at_each_depth(self._workload.prompts, self._reference.answers)
        return output.equality(rounds)

    async def mixed(self) -> Result:
        rounds, _ = await self._at_each_depth(self._workload.prompts, self._reference.answers)
        worker = (await only_lane(self._lane.client)).status.workers[0]
        return output.mixed(rounds, worker.speculation.by_source["ngram"].accepted)

    async def schema(self) -> Result:
        workload = self._workload
        rounds, answers = await self._at_each_depth(
            workload.few, self._reference.schema_answers, **WITH_SCHEMA
        )
        return output.schema(rounds, answers, SCHEMA_KEYS, workload.max_tokens)

    async def batch(self) -> Result:
        await self._depths.pin(self._depths.usual)
        loads = sorted({*self._workload.loads, min(4, self._workload.concurrency)})
        by_load = {load: await self._acceptance(load) for load in loads}
        return acceptance.in_batches(by_load, Method.named(str(self._lane.status.method)))

    async def resume(self) -> Result:
        """A drafter that rests at depth 0 can miss the KV of the tokens that were decoded meanwhile."""
        if not self._depths.can_change:
            return skipped("The depth of this engine cannot change.")
        workload, depths = self._workload, self._depths
        count = len(workload.few)
        await depths.pin(depths.usual)
        before = await workload.trial(self._lane, workload.few, count, count)
        prefilled = max(answer.ttft for answer in before.answers)

        async def draft_again() -> None:
            await asyncio.sleep(prefilled + (before.seconds - prefilled) / 4)
            await depths.pin(depths.usual)

        await depths.pin(0)
        resumed, _ = await asyncio.gather(
            workload.trial(self._lane, workload.few, count, count), draft_again()
        )
        return acceptance.after_depth_0(
            total_stats(before), total_stats(resumed), await self._acceptance(count)
        )

    async def prefix(self) -> Result:
        reference, setup = self._reference, self._lane.status.workers[0].setup
        if setup is None or reference.block_size is None:
            return skipped("This engine does not say how large its blocks are.")
        cached = await cached_on_repeat(self._lane, reference.long_prompts[-1])
        # A drafter costs the last block. In a hybrid model it also changes the size of a block.
        blocks = 1 if setup.block_size == reference.block_size else 2
        return output.prefix(cached, reference.cached_tokens, blocks * setup.block_size)

    async def speed(self) -> Result:
        return speed([await self._speeds(load) for load in self._workload.loads])

    async def long_round(self) -> Round:
        """For comparison with the same prompts after a transfer."""
        prompts, expected = self._reference.long_prompts, self._reference.long_answers
        depth = await self._depths.pin(self._depths.ceiling)
        answers = await self._workload.answer_afresh(self._lane, prompts)
        return Round.of(depth, 1, prompts, expected, answers, self._workload.tolerance)

    async def _at_each_depth(
        self, prompts: Sequence[Prompt], expected: Sequence[Answer], **options: Any
    ) -> tuple[list[Round], list[Answer]]:
        """Then once more while the depth keeps changing, since a stale draft shows only within a request."""
        workload, ceiling = self._workload, self._depths.ceiling
        load = min(workload.concurrency, len(prompts))
        rounds: list[Round] = []
        every_answer: list[Answer] = []

        async def answer(depth: str) -> None:
            log.info("Answering %d prompts at depth %s", len(prompts), depth)
            answers = await answer_greedily(self._lane, prompts, workload.max_tokens, load, **options)
            rounds.append(Round.of(depth, load, prompts, expected, answers, workload.tolerance))
            every_answer.extend(answers)

        if not self._depths.can_change:
            await answer("fixed")
            return rounds, every_answer
        for depth in (ceiling, 0, 1, ceiling):
            await answer(await self._depths.pin(depth))
        answering = asyncio.create_task(answer("changing"))
        try:
            for depth in cycle((0, 1, ceiling)):
                finished, _ = await asyncio.wait([answering], timeout=_SECONDS_AT_EACH_DEPTH)
                if finished:
                    break
                await self._lane.store_depth(depth)
            await answering
        finally:
            answering.cancel()
        return rounds, every_answer

    async def _acceptance(self, load: int) -> SpecDecodeStats:
        """Each prompt is sent equally often, so that loads compare."""
        prompts = self._workload.few
        count = load + -load % len(prompts)
        return total_stats(await self._workload.trial(self._lane, prompts, count, load))

    async def _speeds(self, load: int) -> Speeds:
        """The arms take turns, so that a change in the machine's speed falls on all alike."""
        await self._depths.pin("auto")
        for _ in range(_LEARNING_TRIALS):
            await self._workload.speed(self._lane, load)
        worker = (await only_lane(self._lane.client)).status.workers[0]

        pins = {min(depth, self._depths.ceiling) for depth in _PINS}
        if worker.governor and worker.governor.mode == Mode.UNIFORM and worker.governor.estimates:
            pins = {estimate.depth for estimate in worker.governor.estimates}  # Only these have graphs.
        pinned: dict[int, list[float]] = {depth: [] for depth in sorted(pins) if self._depths.can_change}
        auto: list[float] = []
        arms: list[tuple[Depth, list[float]]] = [("auto", auto), *pinned.items()]
        for trial in range(SPEED_TRIALS):
            log.info("Timing %d at once, round %d of %d", load, trial + 1, SPEED_TRIALS)
            for depth, rates in arms:
                await self._depths.pin(depth)
                rates.append(await self._workload.speed(self._lane, load))
        timed_share = worker.window.timed_share if worker.window else None
        return Speeds(load, self._reference.speeds[load], auto, pinned, timed_share)
