"""Gives an engine the governor that its traits allow."""

from collections.abc import Sequence

from draftlane.speculation.governor.base import Governor
from draftlane.speculation.governor.mixed import MixedGovernor
from draftlane.speculation.governor.modes import EngineTraits, Mode, choose_mode
from draftlane.speculation.governor.ngram import NgramGovernor
from draftlane.speculation.governor.per_request import LookupGovernor, PerRequestGovernor
from draftlane.speculation.governor.uniform import FixedGovernor, UniformGovernor


def create_governor(engine: EngineTraits, depths: Sequence[int], start_depth: int) -> Governor:
    if engine.ngram is not None:
        # Not before now: vLLM's CPU worker crashes at start if numba was imported ahead of it.
        from draftlane.speculation.ngram.drafter import NgramDrafter

        ngram = engine.ngram
        if engine.free_drafts:
            return NgramGovernor(NgramDrafter(ngram.memory_bytes, max(depths)), depths)
        # A plan must also cover the step in flight.
        drafter = NgramDrafter(ngram.memory_bytes, 2 * ngram.max_depth + 1)
        return MixedGovernor(drafter, depths, start_depth, ngram.max_depth)

    mode, _ = choose_mode(engine)
    if mode is Mode.UNIFORM:
        return UniformGovernor(depths, start_depth)
    if mode is not Mode.PER_REQUEST:
        return FixedGovernor(depths, start_depth)
    if engine.free_drafts:
        return LookupGovernor(depths, start_depth, sees_drafts=engine.sees_drafts)
    return PerRequestGovernor(depths, start_depth, sees_drafts=engine.sees_drafts)
