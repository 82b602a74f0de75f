"""The governor as a scheduler meets it: it joins the two policies as the engine's mode allows.

Each step, call `choose`, then `observe`, then, where the scheduler has the drafts in hand, `trim`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import EngineTraits, Mode, choose_mode, depth_limit
from draftlane.speculation.governor.trimmer import Trimmer
from draftlane.speculation.governor.uniform import UniformGovernor

SAMPLE = 32
"""Of a larger batch, about this many requests count towards the pooled acceptance in each step."""
THINNING = 64
"""The trimmer spends its time on requests, so it fits only one step in 1 + batch size // THINNING."""
DEPTH_WINDOW = 16
"""Steps over which the reported depth is averaged, where each request has its own."""


class Step(NamedTuple):
    """A finished step."""

    load: Load
    depth: int
    """What `choose` returned for it."""
    seconds: float | None
    """None unless it was a plain decode step: see `StepTimer`."""
    request_ids: Sequence[str]
    sampled: Sequence[Sequence[int]]
    """For each request, the accepted tokens and then the target's own. Empty during a prefill."""
    drafts: Mapping[str, Sequence[int]]
    """What was verified, for the requests that had a draft."""
    verified: int
    """The sum of the drafts' lengths."""


class Governor:
    def __init__(self, engine: EngineTraits, ladder: Sequence[int], start_depth: int) -> None:
        self.mode, self.reason = choose_mode(engine)
        self.policy = DepthPolicy()
        self._ladder = tuple(ladder)
        self._ceiling = max(ladder)
        self._uniform = UniformGovernor(ladder, start_depth)
        self._trimmer = None
        if self.mode is Mode.PER_REQUEST:
            self._trimmer = Trimmer(self._ceiling, start_depth, sees_drafts=engine.sees_drafts)
        self._free_drafts = self.mode is Mode.PER_REQUEST and engine.lookup
        self._load = Load(1, 0)
        self._depth = min(start_depth, self._ceiling) if self._trimmer else self._ceiling
        self._mean_depth = float(self._depth)
        self._last_step: Step | None = None
        self._steps = 0

    def admit(self, request_id: str, max_tokens: int) -> None:
        if self._trimmer:
            self._trimmer.admit(request_id, max_tokens)

    def release(self, request_id: str) -> None:
        if self._trimmer:
            self._trimmer.release(request_id)

    def choose(self, load: Load, engine_depth: int) -> int:
        """How deep to draft in the step being scheduled. The engine, left alone, would use `engine_depth`."""
        self._load = load
        limit = depth_limit(self.policy, self._ceiling)
        pinned = self.policy.depth is not None
        if self._free_drafts:
            self._depth = self._ceiling
        elif self.mode in (Mode.FIXED, Mode.ASIDE):
            self._depth = limit if pinned else min(limit, engine_depth)
        else:
            self._depth = self._uniform.choose(load, self.policy)
        if self._trimmer:
            drafter_depth = 0 if self._free_drafts else self._depth
            self._trimmer.plan(load, drafter_depth, min(limit, self._depth), pinned=pinned)
        return self._depth

    def observe(self, step: Step) -> None:
        self._last_step = step
        self._steps += 1
        seconds = step.seconds
        if self._trimmer and seconds is not None:
            self._mean_depth += (step.verified / step.load.batch_size - self._mean_depth) / DEPTH_WINDOW
        if self._trimmer and step.verified and self._steps % (1 + step.load.batch_size // THINNING):
            return
        if self._trimmer and seconds is not None:
            cost = self._trimmer.cost
            cost.observe(step.load, step.verified, 0 if self._free_drafts else step.depth, seconds)
            if not self._free_drafts and (prices := cost.prices(step.load, step.depth)):
                # The ladder compares whole drafts, so it is told what the step would have taken uncut.
                seconds += prices.token * max(0, step.depth * step.load.batch_size - step.verified)
        if not self._free_drafts:
            self._uniform.observe(step.load, step.depth, seconds, *_counts(step))

    def trim(self, request_ids: Sequence[str], drafts: Sequence[list[int]]) -> list[list[int]]:
        """Of the drafts that the last observed step made, the parts to verify. Do not edit them."""
        step = self._last_step
        if self._trimmer is None or step is None:
            return [draft[: self._depth] for draft in drafts]
        sampled = step.sampled
        if request_ids != step.request_ids or len(sampled) != len(request_ids):
            by_request = dict(zip(step.request_ids, sampled, strict=False))
            sampled = [by_request.get(request_id, ()) for request_id in request_ids]
        return self._trimmer.trim(request_ids, sampled, drafts)

    def state(self) -> GovernorState:
        """Before any policy: see `under_policy`."""
        state = replace(self._uniform.state(self._load), mode=self.mode, reason=self.reason)
        if self._trimmer is None:
            return state if self.mode is Mode.UNIFORM else replace(state, depth=self._depth)
        state = replace(state, depth=self._mean_depth)
        if not self._free_drafts:
            return state
        acceptance = self._trimmer.acceptance() or state.acceptance
        return replace(
            state, acceptance=acceptance, estimates=self._trimmer.estimates(self._load, self._ladder)
        )


def _counts(step: Step) -> tuple[list[int], list[int]]:
    """Tokens verified and tokens accepted, for a sample of the requests that had a draft."""
    stride = 1 + (len(step.request_ids) - 1) // SAMPLE if step.request_ids else 1
    drafted, accepted = [], []
    for request_id, tokens in zip(step.request_ids[::stride], step.sampled[::stride], strict=False):
        if tokens and (draft := step.drafts.get(request_id)):
            drafted.append(len(draft))
            accepted.append(len(tokens) - 1)
    return drafted, accepted
