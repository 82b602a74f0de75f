"""Gives an engine the governor that its traits allow."""

from collections.abc import Sequence

from draftlane.speculation.governor.base import Governor
from draftlane.speculation.governor.modes import EngineTraits, Mode, choose_mode
from draftlane.speculation.governor.per_request import LookupGovernor, PerRequestGovernor
from draftlane.speculation.governor.uniform import FixedGovernor, UniformGovernor


def create_governor(engine: EngineTraits, depths: Sequence[int], start_depth: int) -> Governor:
    mode, _ = choose_mode(engine)
    if mode is Mode.UNIFORM:
        return UniformGovernor(depths, start_depth)
    if mode is not Mode.PER_REQUEST:
        return FixedGovernor(depths, start_depth)
    if engine.free_drafts:
        return LookupGovernor(depths, start_depth, sees_drafts=engine.sees_drafts)
    return PerRequestGovernor(depths, start_depth, sees_drafts=engine.sees_drafts)
