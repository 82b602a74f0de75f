"""Sends each setting of a sweep the recorded requests, each at the time when it arrived.

The recording sets the throughput, so a setting is judged by the tokens per second that a request gets.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from uuid import uuid4

from draftlane.client import HttpError
from draftlane.cluster.recording import RecordedRequest
from draftlane.cluster.tasks import task_group
from draftlane.errors import DraftlaneError
from draftlane.tuning.lanes import LaneHandle
from draftlane.tuning.load import RequestResult, Trial, stream
from draftlane.tuning.notes import Notes
from draftlane.tuning.replay.traffic import body_for, limited
from draftlane.tuning.sweep.plan import Arm, PlannedTrial, SweepPlan
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import WARM_UP_TOKENS, BenchmarkTarget, Sweep, SweepConfig

_WARM_UP_REQUESTS = 4
_REFUSALS = (400, 413, 422, 429)


def replay_config(recorded: Sequence[RecordedRequest], name: str, rounds: int) -> SweepConfig:
    """Each round is the next part of the recording, so a setting gets every request once."""
    plan = SweepPlan([], concurrencies=[1], min_rounds=min(rounds, len(recorded)), requests_per_client=1)
    return SweepConfig(plan, f"replay of {name}", max_tokens=0, recorded=recorded)


class Replay(Sweep):
    def __init__(self, targets: Sequence[BenchmarkTarget], config: SweepConfig) -> None:
        super().__init__(targets, config)
        # A setting's caches last from round to round, and hold nothing of another setting's.
        self._salts = {arm: uuid4().hex for arm in (self._baseline, *self._arms)}
        self._notes = Notes()

    async def run(self, record: Callable[[list[Row]], None]) -> None:
        try:
            await super().run(record)
        finally:
            self._notes.warn()
        if not self.rows():
            raise DraftlaneError(
                "Every request was refused. Give the flags of the server that recorded them."
            )

    async def _drop_long_prompts(self, lane: LaneHandle) -> None:
        """A request that is too long is refused in its turn, like any other that the lane cannot take."""

    async def _warm_up(self, lane: LaneHandle) -> None:
        for recorded in self._config.recorded[:_WARM_UP_REQUESTS]:
            await self._send(limited(recorded, WARM_UP_TOKENS, None), lane, uuid4().hex)

    async def _measure(self, trial: PlannedTrial, lane: LaneHandle) -> None:
        everything, rounds = self._config.recorded, self._plan.min_rounds
        first, end = (number * len(everything) // rounds for number in (trial.round, trial.round + 1))
        offset = time.monotonic() - everything[first].arrived
        tasks = []
        async with task_group() as group:
            for recorded in everything[first:end]:
                await asyncio.sleep(recorded.arrived + offset - time.monotonic())
                tasks.append(group.create_task(self._send(recorded, lane, self._salts[trial.arm])))
        if answers := tuple(filter(None, (task.result() for task in tasks))):
            result = Trial(answers, sum(answer.seconds for answer in answers))
            self._trials[trial.arm, trial.concurrency][trial.round] = result

    async def _send(self, recorded: RecordedRequest, lane: LaneHandle, salt: str) -> RequestResult | None:
        try:
            return await stream(lane.client, recorded.path, body_for(recorded, lane.status, salt))
        except HttpError as error:
            if error.status not in _REFUSALS:
                raise DraftlaneError(f"The request {recorded.id} failed: {error}") from None
            self._notes.add(
                f"Skipped a request that {lane.status.lane} refused ({error!s:.200})", recorded.id
            )
            return None

    def _row(self, arm: Arm, concurrency: int) -> Row:
        return super()._row(arm, concurrency).model_copy(update={"concurrency": None})
