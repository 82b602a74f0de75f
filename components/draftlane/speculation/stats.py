"""Counts of what speculation did, for one request or for a whole worker."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, zip_longest
from typing import Any, Self


@dataclass(frozen=True)
class DraftCounts:
    drafted: int
    accepted: int


@dataclass(frozen=True)
class SpecDecodeStats:
    steps: int = 0
    """Every decode step, with or without a draft. The step that reads the prompt is not one."""
    drafted: int = 0
    accepted_at: tuple[int, ...] = ()
    """For each draft position, the number of steps in which it was accepted."""
    ngram_drafted: int = 0
    ngram_accepted: int = 0
    """Of the tokens above, those that came from Draftlane's n-gram drafter. The rest are the engine's own."""

    @classmethod
    def from_histogram(cls, histogram: Sequence[int], drafted: int) -> Self:
        """`histogram[j]` is the number of steps that accepted exactly `j` draft tokens."""
        at_least = list(accumulate(reversed(histogram)))[::-1]
        return cls(steps=sum(histogram), drafted=drafted, accepted_at=tuple(at_least[1:]))

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> Self:
        steps = summary["steps"]
        ngram = summary["by_source"].get("ngram", {})
        return cls(
            steps=steps,
            drafted=summary["drafted"],
            accepted_at=tuple(round(share * steps) for share in summary["per_position"]),
            ngram_drafted=ngram.get("drafted", 0),
            ngram_accepted=ngram.get("accepted", 0),
        )

    def __add__(self, other: "SpecDecodeStats") -> "SpecDecodeStats":
        positions = zip_longest(self.accepted_at, other.accepted_at, fillvalue=0)
        return SpecDecodeStats(
            steps=self.steps + other.steps,
            drafted=self.drafted + other.drafted,
            accepted_at=tuple(map(sum, positions)),
            ngram_drafted=self.ngram_drafted + other.ngram_drafted,
            ngram_accepted=self.ngram_accepted + other.ngram_accepted,
        )

    def __sub__(self, earlier: "SpecDecodeStats") -> "SpecDecodeStats":
        positions = zip_longest(self.accepted_at, earlier.accepted_at, fillvalue=0)
        return SpecDecodeStats(
            steps=self.steps - earlier.steps,
            drafted=self.drafted - earlier.drafted,
            accepted_at=tuple(now - before for now, before in positions),
            ngram_drafted=self.ngram_drafted - earlier.ngram_drafted,
            ngram_accepted=self.ngram_accepted - earlier.ngram_accepted,
        )

    @property
    def accepted(self) -> int:
        return sum(self.accepted_at)

    @property
    def mean_accepted_length(self) -> float:
        """Tokens per step, the target's own included."""
        return 1 + self.accepted / max(self.steps, 1)

    @property
    def per_position(self) -> list[float]:
        """The share of steps that accepted each position, with just enough digits to recover the counts."""
        digits = max(3, len(str(self.steps)))
        return [round(count / max(self.steps, 1), digits) for count in self.accepted_at]

    @property
    def by_source(self) -> dict[str, DraftCounts]:
        """The engine's drafter is a model, or one of its own lookups, such as vLLM's `suffix`."""
        return {
            "ngram": DraftCounts(self.ngram_drafted, self.ngram_accepted),
            "engine": DraftCounts(self.drafted - self.ngram_drafted, self.accepted - self.ngram_accepted),
        }

    def summary(self) -> dict[str, Any]:
        """The figures under their public names."""
        return {
            "steps": self.steps,
            "drafted": self.drafted,
            "accepted": self.accepted,
            "mean_accepted_length": self.mean_accepted_length,
            "per_position": self.per_position,
            "by_source": {source: asdict(counts) for source, counts in self.by_source.items()},
        }
