"""Governors that run the whole batch at one depth."""

from collections.abc import Sequence
from dataclasses import replace

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import depth_limit


class UniformGovernor:
    """The bandit chooses the depth."""

    def __init__(self, depths: Sequence[int], start_depth: int) -> None:
        self._bandit = DepthBandit(depths, start_depth)
        self._load = Load(1, 0)

    def choose(self, load: Load, policy: DepthPolicy, engine_depth: int) -> int:
        self._load = load
        return self._bandit.choose(load, policy)

    def observe(self, step: Step) -> None:
        drafted, accepted = step.acceptance_sample()
        self._bandit.observe(step.load, step.depth, step.seconds, drafted, accepted, step.prefill_seconds)

    def state(self) -> GovernorState:
        return self._bandit.state(self._load)


class LookupGovernor(UniformGovernor):
    """For the engine's own n-gram and suffix drafters, whose drafts may be short or missing."""

    def observe(self, step: Step) -> None:
        """A depth is judged by all the requests, so what a draft lacks counts as rejected."""
        if step.depth >= max(step.drafted.values(), default=1):
            drafted = step.drafted.keys() if step.load.opted_out else step.request_ids
            step = step._replace(drafted=dict.fromkeys(drafted, step.depth))
        super().observe(step)


class FixedGovernor(UniformGovernor):
    """The engine or the operator chooses the depth. The bandit only watches, so that estimates are shown."""

    def __init__(self, depths: Sequence[int], start_depth: int) -> None:
        super().__init__(depths, start_depth)
        self._depth = max(depths)

    def choose(self, load: Load, policy: DepthPolicy, engine_depth: int) -> int:
        self._load, self._depth = load, depth_limit(policy, self._bandit.depths[-1])
        if policy.depth is None:
            self._depth = min(self._depth, engine_depth)
        return self._depth

    def state(self) -> GovernorState:
        return replace(super().state(), depth=self._depth)
