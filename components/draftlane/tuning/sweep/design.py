"""What a sweep runs, and in which order. Pure."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from draftlane.tuning.prompts import Prompt

Depth = int | Literal["auto"]
T = TypeVar("T")

_USUAL_DEPTHS = (2, 4, 8)
_DEEPEST_USUAL = 16


@dataclass(frozen=True)
class Arm:
    """One way to serve."""

    engine: str
    """A value of `--speculate`, or a lane's name."""
    depth: Depth | None = None
    """None where there is no drafter."""


@dataclass(frozen=True)
class Step:
    arm: Arm
    concurrency: int
    round: int


@dataclass(frozen=True)
class SweepPlan:
    prompts: Sequence[Prompt]
    concurrencies: Sequence[int]
    least_rounds: int
    requests_per_client: int

    def rounds(self, concurrency: int) -> int:
        """Enough to send every prompt. So at low load, arms take turns at almost every prompt."""
        return max(self.least_rounds, math.ceil(len(self.prompts) / (concurrency * self.requests_per_client)))

    def prompts_of(self, step: Step) -> list[Prompt]:
        """The same for every arm, so that trials compare in pairs."""
        return batch_of(self.prompts, step.concurrency * self.requests_per_client, step.round)

    def steps(self, arms: Sequence[Arm]) -> list[Step]:
        """All loads advance together, so an interrupted sweep has something to say of each."""
        cells = [(each, number) for each in self.concurrencies for number in range(self.rounds(each))]
        cells.sort(key=lambda cell: cell[1] / self.rounds(cell[0]))
        return [Step(arm, each, number) for each, number in cells for arm in turns(arms, number)]

    def stages(self, baseline: Arm, arms: Sequence[Arm], side_by_side: bool) -> list[list[Step]]:
        """The engines of one stage are loaded together.

        Where only one fits, the baseline runs half first and half last, so drift widens the interval.
        """
        if side_by_side:
            return [self.steps([baseline, *arms])]
        plain = self.steps([baseline])
        drafted = [self.steps(list(group)) for _, group in itertools.groupby(arms, lambda arm: arm.engine)]
        before, after = ([step for step in plain if step.round % 2 == half] for half in (0, 1))
        return [stage for stage in (before, *drafted, after) if stage]


def usual_depths(ceiling: int) -> list[Depth]:
    fixed = {depth for depth in _USUAL_DEPTHS if depth < ceiling}
    return [*sorted(fixed | ({ceiling} if ceiling <= _DEEPEST_USUAL else set())), "auto"]


def batch_of(prompts: Sequence[T], count: int, round_: int) -> list[T]:
    """Each round takes the next prompts, and wraps around at their end."""
    return [prompts[(round_ * count + index) % len(prompts)] for index in range(count)]


def turns(arms: Sequence[T], shift: int) -> Iterator[T]:
    """So that no arm always runs first, or always after the same one."""
    order = arms[::-1] if shift % 2 else arms
    return itertools.islice(itertools.cycle(order), shift // 2, shift // 2 + len(order))
