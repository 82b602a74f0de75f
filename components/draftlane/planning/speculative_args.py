"""The drafter that the operator asked for, whichever flags said so."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from draftlane.errors import UsageError
from draftlane.speculation.methods import Method


@dataclass(frozen=True)
class SpeculativeArgs:
    method: Method | Literal["auto", "off"] = "auto"
    """With "auto" and a drafter, the drafter's checkpoint tells the method."""
    drafter: str | None = None
    max_depth: int | None = None
    depth: int | None = None
    """Pinned. None leaves the depth to the governor."""
    options: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        """As a value of `--speculate`."""
        return f"{self.method}:{self.drafter}" if self.drafter else str(self.method)

    def with_depths(self, depth: int | None, max_depth: int | None) -> Self:
        """Add `--depth` and `--max-depth`, which must agree with each other and with the JSON."""
        if self.method == "off" and (depth or max_depth):
            flag = "--depth" if depth else "--max-depth"
            raise UsageError(f"{flag} has no meaning with --speculate off; drop one of them")
        if max_depth and self.max_depth and max_depth != self.max_depth:
            raise UsageError(
                f"--max-depth is {max_depth} but num_speculative_tokens is {self.max_depth}; "
                "both are the ceiling, so drop one"
            )
        ceiling = max_depth or self.max_depth
        if depth and ceiling and depth > ceiling:
            name = "--max-depth" if max_depth else "num_speculative_tokens"
            raise UsageError(f"--depth {depth} is above {name} {ceiling}; lower the one or raise the other")
        return replace(self, depth=depth, max_depth=ceiling)
