"""Gives an engine the governor that its traits allow."""

from collections.abc import Sequence

from draftlane.speculation.governor.base import Governor
from draftlane.speculation.governor.modes import EngineTraits, Mode, choose_mode
from draftlane.speculation.governor.planner import DraftPlanner
from draftlane.speculation.governor.uniform import FixedGovernor, LookupGovernor, UniformGovernor


def create_governor(engine: EngineTraits, depths: Sequence[int], start_depth: int) -> Governor:
    if engine.ngram is not None:
        return DraftPlanner(engine, depths, start_depth)
    mode, _ = choose_mode(engine)
    if mode is not Mode.UNIFORM:
        return FixedGovernor(depths, start_depth)
    if engine.free_drafts:
        return LookupGovernor(depths, start_depth)
    return UniformGovernor(depths, start_depth)
