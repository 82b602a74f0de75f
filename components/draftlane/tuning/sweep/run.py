"""Runs a sweep: each trial in its turn, with the rows brought up to date after every one."""

import logging
import math
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, replace

from tqdm.contrib.logging import logging_redirect_tqdm

from draftlane.cluster.recording import RecordedRequest
from draftlane.cluster.status import Depth, LaneStatus
from draftlane.errors import UsageError
from draftlane.speculation.governor.modes import Mode
from draftlane.tuning.context_fit import prompts_that_fit
from draftlane.tuning.lanes import LaneHandle, request_fields
from draftlane.tuning.load import Trial, run_trial
from draftlane.tuning.progress import Progress
from draftlane.tuning.sweep.figures import figures
from draftlane.tuning.sweep.plan import Arm, PlannedTrial, SweepPlan, default_depths
from draftlane.tuning.sweep.row import PLAIN, Row

log = logging.getLogger(__name__)

WARM_UP_TOKENS = 8


@dataclass(frozen=True)
class BenchmarkTarget:
    """A server that the sweep starts itself, or a lane of a running deployment."""

    name: str
    ceiling: int
    """0 without a drafter."""
    open: Callable[[], AbstractAsyncContextManager[LaneHandle]]
    command: Callable[[Depth | None], list[str]]
    """What an operator would type to serve this way."""
    context_length: int | None = None
    """Where it may be below the baseline's."""
    variant: str = ""
    """What sets it apart from the usual way to run its drafter."""


@dataclass(frozen=True)
class SweepConfig:
    plan: SweepPlan
    dataset: str
    max_tokens: int
    temperature: float = 0.0
    depths: Sequence[Depth] = ()
    """None given: the default ones, up to each drafter's ceiling."""
    side_by_side: bool = True
    deadline: float = math.inf
    """By `time.monotonic`. Past it, the sweep ends once all arms are level, at `min_rounds` or more."""
    recorded: Sequence[RecordedRequest] = ()
    """What a `Replay` sends in place of the plan's prompts, in the order of arrival."""

    @property
    def has_tools(self) -> bool:
        in_recording = any(each.request.get("tools") for each in self.recorded)
        return in_recording or any(prompt.tools for prompt in self.plan.prompts)


class Sweep:
    def __init__(self, targets: Sequence[BenchmarkTarget], config: SweepConfig) -> None:
        self._targets = {target.name: target for target in targets}
        self._config = config
        self._plan = config.plan
        self._lanes: dict[str, LaneStatus] = {}
        self._trials: dict[tuple[Arm, int], dict[int, Trial]] = defaultdict(dict)
        """By arm and concurrency, then by round."""

        arms = [Arm(target.name, depth) for target in targets for depth in self._depths(target)]
        if not arms:
            raise UsageError("There is no drafter to measure. Name one with --speculate.")
        plain = [target for target in targets if not target.ceiling]
        if plain:
            self._baseline = Arm(plain[0].name)
        else:
            log.warning(
                "There is no plain lane, so the baseline is depth 0, which still pays for its drafter"
            )
            self._baseline = Arm(arms[0].target, 0)
        self._arms = [arm for arm in arms if arm != self._baseline]

    async def run(self, record: Callable[[list[Row]], None]) -> None:
        async with AsyncExitStack() as stack:
            baseline = await self._open(self._baseline.target, stack)
            await self._drop_long_prompts(baseline)
            await self._warm_up(baseline)
            lanes = {self._baseline.target: baseline}
            stages = self._plan.stages(self._baseline, self._arms, self._config.side_by_side)
            deadline = self._config.deadline
            with logging_redirect_tqdm(), Progress("Trial", sum(map(len, stages)), deadline) as progress:
                for stage in stages:
                    await self._load(stage, lanes, stack)
                    progress.unpause()  # Loading says nothing of the time that trials take.
                    for trial in stage:
                        lane = lanes[trial.arm.target]
                        if trial.arm.depth is not None:
                            await lane.set_depth(trial.arm.depth)
                        await self._measure(trial, lane)
                        progress.update()
                        record(self.rows())
                        if time.monotonic() > deadline and self._is_level():
                            return

    def rows(self) -> list[Row]:
        return [
            self._row(arm, concurrency)
            for concurrency in self._plan.concurrencies
            for arm in (self._baseline, *self._arms)
            if self._trials[arm, concurrency]
        ]

    def _is_level(self) -> bool:
        paired_rounds = {
            len(self._trials[arm, load].keys() & self._trials[self._baseline, load].keys())
            for arm in self._arms
            for load in self._plan.concurrencies
        }
        return len(paired_rounds) == 1 and min(paired_rounds) >= self._plan.min_rounds

    def _depths(self, target: BenchmarkTarget) -> Sequence[Depth]:
        if not target.ceiling:
            return ()
        for depth in self._config.depths:
            if depth != "auto" and depth > target.ceiling:
                raise UsageError(f"{target.name} drafts at most {target.ceiling}. Leave out depth {depth}.")
        return self._config.depths or default_depths(target.ceiling)

    async def _load(
        self, stage: list[PlannedTrial], lanes: dict[str, LaneHandle], stack: AsyncExitStack
    ) -> None:
        """Leaves in `lanes` those that the stage needs, and no others."""
        names = dict.fromkeys(trial.arm.target for trial in stage)
        if lanes.keys() - names:
            await stack.aclose()
            lanes.clear()
        for name in names:
            if name not in lanes:
                lanes[name] = await self._open(name, stack)
                await self._warm_up(lanes[name])

    async def _open(self, name: str, stack: AsyncExitStack) -> LaneHandle:
        target = self._targets[name]
        log.info("Preparing %s", name if target.ceiling else "the baseline")
        lane = await stack.enter_async_context(target.open())
        self._lanes[name] = lane.status
        governor = lane.status.workers[0].governor
        is_pinned = any(arm.target == name and arm.depth != "auto" for arm in self._arms)
        if is_pinned and governor and governor.mode in (Mode.FIXED, Mode.ASIDE):
            raise UsageError(f"The depth of {name} cannot change. {governor.reason} Give --depth auto.")
        return lane

    async def _drop_long_prompts(self, lane: LaneHandle) -> None:
        """For all arms alike, so that trials still compare in pairs."""
        contexts = [target.context_length for target in self._targets.values() if target.context_length]
        shortest = min(contexts, default=None)
        prompts = await prompts_that_fit(lane, self._plan.prompts, self._config.max_tokens, shortest)
        self._plan = replace(self._plan, prompts=prompts)

    async def _warm_up(self, lane: LaneHandle) -> None:
        """At the highest load, with the longest prompts."""
        count = max(self._plan.concurrencies)
        longest = sorted(self._plan.prompts, key=lambda prompt: -len(str(prompt.messages)))[:count]
        options = request_fields(lane.status, WARM_UP_TOKENS, self._config.temperature)
        await run_trial(lane.client, longest, count, options, salted=True)

    async def _measure(self, trial: PlannedTrial, lane: LaneHandle) -> None:
        prompts = self._plan.prompts_of(trial)
        options = request_fields(lane.status, self._config.max_tokens, self._config.temperature)
        result = await run_trial(lane.client, prompts, trial.concurrency, options, salted=True)
        self._trials[trial.arm, trial.concurrency][trial.round] = result

    def _row(self, arm: Arm, concurrency: int) -> Row:
        lane = self._lanes[arm.target]
        trials, baseline = self._trials[arm, concurrency], self._trials[self._baseline, concurrency]
        return Row(
            target=lane.model,
            method=PLAIN if arm == self._baseline else str(lane.method),
            dataset=self._config.dataset,
            n=arm.depth or 0,
            concurrency=concurrency,
            drafter=lane.drafter or "",
            variant=self._variant(arm.target),
            baseline="no drafter" if self._baseline.depth is None else "depth 0",
            engine=lane.workers[0].engine,
            command=shlex.join(self._targets[arm.target].command(arm.depth)),
            **figures(trials, baseline, is_greedy=not (self._config.temperature or self._config.recorded)),
        )

    def _variant(self, name: str) -> str:
        """The target's whole name, where its method, drafter and variant do not tell it from another."""
        keys = {
            each: (lane.method, lane.drafter, self._targets[each].variant)
            for each, lane in self._lanes.items()
        }
        has_twin = list(keys.values()).count(keys[name]) > 1
        return name if has_twin else self._targets[name].variant
