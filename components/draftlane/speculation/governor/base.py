"""What a scheduler asks of a governor. `create.py` picks the one that suits the engine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.plan import DraftReport

SAMPLE = 32
"""Of a larger batch, about this many requests count towards the pooled acceptance in each step."""


class Step(NamedTuple):
    """A finished step."""

    load: Load
    depth: int
    """What `choose` returned for it."""
    seconds: float | None
    """None if its time says nothing about depth: see `StepTimer`."""
    request_ids: Sequence[str]
    sampled: Sequence[Sequence[int]]
    """For each request, the accepted tokens and then the target's own. Empty during a prefill."""
    drafted: Mapping[str, int]
    """The length of each draft that was verified."""
    verified: int
    """Their sum, and any padding."""
    prefill_seconds: float = 0.0
    """The part of `seconds` that is estimated to have gone to prefill."""
    report: DraftReport | None = None
    """From the n-gram drafter, where that runs."""

    def acceptance_sample(self) -> tuple[list[int], list[int]]:
        """Tokens verified and tokens accepted, for a sample of the requests that had a draft."""
        stride = 1 + max(len(self.request_ids) - 1, 0) // SAMPLE
        drafted, accepted = [], []
        for request_id, tokens in zip(self.request_ids[::stride], self.sampled[::stride], strict=False):
            if tokens and (length := self.drafted.get(request_id)):
                drafted.append(length)
                accepted.append(len(tokens) - 1)
        return drafted, accepted


class Governor(Protocol):
    """A depth policy. It drafts nothing. Each step goes `choose`, then `observe`."""

    def choose(self, load: Load, policy: DepthPolicy, engine_depth: int) -> int:
        """How deep the engine's own drafter goes in this step. Left alone, it would use `engine_depth`."""

    def observe(self, step: Step) -> None: ...

    def state(self) -> GovernorState:
        """Before any policy: see `under_policy`."""
