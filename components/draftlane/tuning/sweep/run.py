"""Runs a sweep: each trial in its turn, with the rows brought up to date after every one."""

import logging
import math
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from draftlane.cluster.status import LaneStatus
from draftlane.errors import UsageError
from draftlane.speculation.governor.modes import Mode
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.load import Trial, run_trial
from draftlane.tuning.progress import Progress
from draftlane.tuning.sweep.design import Arm, Depth, Step, SweepPlan, usual_depths
from draftlane.tuning.sweep.engines import BenchmarkTarget
from draftlane.tuning.sweep.figures import figures
from draftlane.tuning.sweep.row import PLAIN, Row

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class Settings:
    design: SweepPlan
    dataset: str
    max_tokens: int
    temperature: float = 0.0
    depths: Sequence[Depth] = ()
    """None given: the usual ones, up to each drafter's ceiling."""
    side_by_side: bool = True
    deadline: float = math.inf
    """By `time.monotonic`. Past it, the sweep ends once all arms are level, at the least rounds or more."""


class Sweep:
    def __init__(self, contenders: Sequence[BenchmarkTarget], settings: Settings) -> None:
        self._contenders, self._settings = {each.name: each for each in contenders}, settings
        self._arms = [Arm(each.name, depth) for each in contenders for depth in self._depths(each)]
        if not self._arms:
            raise UsageError("There is no drafter to measure. Name one with --speculate.")
        if plain := next((each for each in contenders if not each.ceiling), None):
            self._baseline = Arm(plain.name)
        else:
            log.warning(
                "There is no plain lane, so the baseline is depth 0, which still pays for its drafter"
            )
            self._baseline = Arm(self._arms[0].engine, 0)
            self._arms = [arm for arm in self._arms if arm != self._baseline]
        self._lanes: dict[str, LaneStatus] = {}
        self._trials: dict[tuple[Arm, int], dict[int, Trial]] = defaultdict(dict)

    async def run(self, record: Callable[[list[Row]], None]) -> None:
        design = self._settings.design
        stages = design.stages(self._baseline, self._arms, self._settings.side_by_side)
        progress = Progress(
            "trial", [step.concurrency for stage in stages for step in stage], self._settings.deadline
        )
        for stage in stages:
            async with AsyncExitStack() as stack:
                opened = {}
                for name in dict.fromkeys(step.arm.engine for step in stage):
                    log.info("Preparing %s", name if self._contenders[name].ceiling else "the baseline")
                    opened[name] = await stack.enter_async_context(self._contenders[name].open())
                    await self._warm_up(name, opened[name])
                for step in stage:
                    with progress.step(step.concurrency):
                        await self._measure(step, opened[step.arm.engine])
                    record(self.rows())
                    if time.monotonic() > self._settings.deadline and self._is_level():
                        return

    def _is_level(self) -> bool:
        paired = {
            len(self._trials[arm, each].keys() & self._trials[self._baseline, each].keys())
            for arm in self._arms
            for each in self._settings.design.concurrencies
        }
        return len(paired) == 1 and min(paired) >= self._settings.design.least_rounds

    def rows(self) -> list[Row]:
        return [
            self._row(arm, concurrency)
            for concurrency in self._settings.design.concurrencies
            for arm in (self._baseline, *self._arms)
            if self._trials[arm, concurrency]
        ]

    def _depths(self, contender: BenchmarkTarget) -> Sequence[Depth]:
        if not contender.ceiling:
            return ()
        if beyond := [each for each in self._settings.depths if each != "auto" and each > contender.ceiling]:
            raise UsageError(
                f"{contender.name} drafts at most {contender.ceiling}. Leave out depth {beyond[0]}."
            )
        return self._settings.depths or usual_depths(contender.ceiling)

    async def _warm_up(self, name: str, opened: LaneHandle) -> None:
        """With the longest prompts, so that one that does not fit fails now."""
        client, lane = opened.client, opened.status
        self._lanes[name] = lane
        governor = lane.workers[0].governor
        is_swept = any(arm.engine == name and arm.depth != "auto" for arm in self._arms)
        if is_swept and governor and governor.mode in (Mode.FIXED, Mode.ASIDE):
            raise UsageError(f"The depth of {name} cannot change. {governor.reason} Give --depth auto.")
        design = self._settings.design
        count = max(design.concurrencies)
        longest = sorted(design.prompts, key=lambda prompt: -len(str(prompt.messages)))[:count]
        await run_trial(client, longest, count, self._options(lane) | {"max_tokens": WARM_UP_TOKENS})

    async def _measure(self, step: Step, opened: LaneHandle) -> None:
        client, lane = opened.client, opened.status
        if step.arm.depth is not None:
            await opened.set_depth(step.arm.depth)
        prompts = self._settings.design.prompts_of(step)
        trial = await run_trial(client, prompts, step.concurrency, self._options(lane))
        self._trials[step.arm, step.concurrency][step.round] = trial

    def _options(self, lane: LaneStatus) -> dict[str, Any]:
        return {
            "model": lane.model,
            "max_tokens": self._settings.max_tokens,
            "temperature": self._settings.temperature,
            "speculation": {"report": True, "lane": lane.lane},
        }

    def _row(self, arm: Arm, concurrency: int) -> Row:
        lane, is_baseline = self._lanes[arm.engine], arm == self._baseline
        trials, baseline = self._trials[arm, concurrency], self._trials[self._baseline, concurrency]
        drafting = [(each.method, each.drafter) for each in self._lanes.values()]
        has_twin = drafting.count((lane.method, lane.drafter)) > 1
        return Row(
            target=lane.model,
            method=PLAIN if is_baseline else str(lane.method),
            dataset=self._settings.dataset,
            n=arm.depth or 0,
            concurrency=concurrency,
            drafter=lane.drafter or "",
            variant=arm.engine if has_twin else "",
            baseline="no drafter" if self._baseline.depth is None else "depth 0",
            engine=lane.workers[0].engine,
            command=shlex.join(self._contenders[arm.engine].command(arm.depth)),
            **figures(trials, baseline, is_greedy=not self._settings.temperature),
        )
