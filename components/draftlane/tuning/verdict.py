"""What the comparisons of a verification add up to. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Literal, Self

from draftlane.tuning.compare import Answer, Outcome, compare
from draftlane.tuning.prompts import Prompt

_EXCERPT = 30


@dataclass(frozen=True)
class Difference:
    prompt: str
    """Its place in the file."""
    outcome: Outcome
    agreed: int
    gap: float | None
    expected: str
    """The reference's text around the parting."""
    got: str


@dataclass(frozen=True)
class Round:
    """Every prompt answered once, and compared with a reference."""

    depth: str | None
    """None without a drafter."""
    at_once: int
    prompts: int
    agreed: int
    """Tokens that were compared and found equal."""
    drafted: int
    accepted: int
    differences: tuple[Difference, ...]

    @classmethod
    def of(
        cls,
        depth: str | None,
        at_once: int,
        prompts: Sequence[Prompt],
        reference: Sequence[Answer],
        answers: Sequence[Answer],
        tolerance: float,
    ) -> Self:
        agreed, differences = 0, []
        for prompt, expected, got in zip(prompts, reference, answers, strict=True):
            found = compare(expected, got, tolerance)
            agreed += found.agreed
            if found.outcome is not Outcome.IDENTICAL:
                texts = _around_parting(expected.text, got.text)
                differences.append(Difference(prompt.place, found.outcome, found.agreed, found.gap, *texts))
        drafted, accepted = sum(got.drafted for got in answers), sum(got.accepted for got in answers)
        return cls(depth, at_once, len(prompts), agreed, drafted, accepted, tuple(differences))

    def count(self, outcome: Outcome) -> int:
        if outcome is Outcome.IDENTICAL:
            return self.prompts - len(self.differences)
        return sum(difference.outcome is outcome for difference in self.differences)


@dataclass(frozen=True)
class Verdict:
    model: str
    method: str
    drafter: str | None
    tolerance: float
    rounds: tuple[Round, ...]
    control: Round | None
    """The target batched against itself alone, with no drafter: how much it differs anyway."""

    @property
    def result(self) -> Literal["identical", "rounding", "corruption", "inconclusive"]:
        if self._count(Outcome.CORRUPTION):
            return "corruption"
        if not any(each.accepted for each in self.rounds):
            return "inconclusive"
        return "rounding" if self._count(Outcome.ROUNDING) else "identical"

    @property
    def summary(self) -> str:
        answers = sum(each.prompts for each in self.rounds)
        match self.result:
            case "corruption":
                return (
                    f"Corruption: {self._count(Outcome.CORRUPTION)} of {answers} answers leave the "
                    f"target's own by more than rounding explains ({self.tolerance:g} nats). {self._advice()}"
                )
            case "inconclusive" if not any(each.drafted for each in self.rounds):
                return (
                    "Inconclusive: no token was drafted, so speculation was not tested. "
                    "Use longer answers, or for a lookup drafter prompts whose answers repeat them."
                )
            case "inconclusive":
                return (
                    "Inconclusive: no draft was accepted, so only rejection was tested. "
                    "Use longer answers, and check that the drafter was trained for this target."
                )
            case "rounding":
                return (
                    f"Lossless up to rounding: {self._count(Outcome.ROUNDING)} of {answers} answers "
                    f"differ, and each parts at a near-tie (within {self.tolerance:g} nats)."
                )
            case "identical":
                return f"Lossless: all {answers} answers are identical, token for token."

    def _advice(self) -> str:
        if self.control and self.control.count(Outcome.CORRUPTION):
            return (
                "Batching alone does that to this target too, so the drafter may not be the cause. "
                "If the target is quantised, raise --tolerance."
            )
        return "Do not serve with this drafter; try another method or attention backend."

    def _count(self, outcome: Outcome) -> int:
        return sum(each.count(outcome) for each in self.rounds)


def _around_parting(one: str, other: str) -> tuple[str, str]:
    parting = len(commonprefix([one, other]))  # noqa: RUF071
    around = slice(max(parting - _EXCERPT, 0), parting + _EXCERPT)
    return one[around], other[around]
