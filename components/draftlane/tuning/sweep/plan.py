"""What a sweep runs, and in which order. Pure."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from draftlane.cluster.status import Depth
from draftlane.tuning.prompts import Prompt

T = TypeVar("T")

_DEFAULT_DEPTHS = (2, 4, 8)
_DEEPEST_DEFAULT = 16


@dataclass(frozen=True)
class Arm:
    """One way to serve."""

    target: str
    """The name of a `BenchmarkTarget`."""
    depth: Depth | None = None
    """None where there is no drafter."""


@dataclass(frozen=True)
class PlannedTrial:
    arm: Arm
    concurrency: int
    round: int


@dataclass(frozen=True)
class SweepPlan:
    prompts: Sequence[Prompt]
    concurrencies: Sequence[int]
    min_rounds: int
    requests_per_client: int

    def rounds(self, concurrency: int) -> int:
        """Enough to send every prompt. So at low load, arms take turns at almost every prompt."""
        return max(self.min_rounds, math.ceil(len(self.prompts) / (concurrency * self.requests_per_client)))

    def prompts_of(self, trial: PlannedTrial) -> list[Prompt]:
        """The same for every arm, so that trials compare in pairs. They wrap around at the file's end."""
        count = trial.concurrency * self.requests_per_client
        return [self.prompts[(trial.round * count + index) % len(self.prompts)] for index in range(count)]

    def trials(self, arms: Sequence[Arm]) -> list[PlannedTrial]:
        """All loads advance together, so an interrupted sweep has something to say of each."""
        rounds = [(load, number) for load in self.concurrencies for number in range(self.rounds(load))]
        rounds.sort(key=lambda each: each[1] / self.rounds(each[0]))
        return [PlannedTrial(arm, load, number) for load, number in rounds for arm in rotated(arms, number)]

    def stages(self, baseline: Arm, arms: Sequence[Arm], side_by_side: bool) -> list[list[PlannedTrial]]:
        """The engines of one stage are loaded together.

        Where only one fits, the baseline runs half first and half last, so drift widens the interval.
        """
        if side_by_side:
            return [self.trials([baseline, *arms])]
        plain = self.trials([baseline])
        first = [trial for trial in plain if trial.round % 2 == 0]
        last = [trial for trial in plain if trial.round % 2 == 1]
        drafted = [self.trials(list(group)) for _, group in itertools.groupby(arms, lambda arm: arm.target)]
        return [stage for stage in (first, *drafted, last) if stage]


def default_depths(ceiling: int) -> list[Depth]:
    fixed = [depth for depth in _DEFAULT_DEPTHS if depth < ceiling]
    if ceiling <= _DEEPEST_DEFAULT:
        fixed.append(ceiling)
    return [*fixed, "auto"]


def rotated(arms: Sequence[T], round_: int) -> list[T]:
    """Their order in that round, so that no arm always runs first, or always after the same one."""
    order = list(reversed(arms) if round_ % 2 else arms)
    first = round_ // 2 % len(order)
    return order[first:] + order[:first]
