"""How much freedom an engine leaves the governor, and what an operator's policy takes away."""

from dataclasses import dataclass, replace
from enum import StrEnum

from draftlane.speculation.depth import DepthPolicy, GovernorState
from draftlane.speculation.methods import NgramConfig


class Mode(StrEnum):
    PER_REQUEST = "per-request"
    UNIFORM = "uniform"
    FIXED = "fixed"
    ASIDE = "aside"
    PINNED = "pinned"


@dataclass(frozen=True)
class EngineTraits:
    """What the engine turned out to be, once it had resolved its own defaults."""

    free_drafts: bool = False
    """The drafter has no weights, so drafting costs next to nothing."""
    asynchronous: bool = False
    full_graphs: bool = False
    """Decode steps replay captured graphs, provided that every request has the same depth."""
    data_parallel: bool = False
    adaptive_verification: bool = False
    operator_table: bool = False
    """The operator wrote a table of depth by batch size."""
    ngram: NgramConfig | None = None
    """Draftlane's n-gram drafter runs: in place of a free drafter, or beside any other."""
    token_budget: int = 8192
    """The most tokens that the scheduler puts in one step."""


def choose_mode(engine: EngineTraits) -> tuple[Mode, str]:
    """The mode, and why, as a sentence for an operator."""
    if engine.ngram and engine.free_drafts:
        return Mode.PER_REQUEST, "Each n-gram draft is as long as its chance of acceptance makes worthwhile."
    if engine.ngram:
        return (
            Mode.UNIFORM,
            "The model drafts to one depth, and the n-gram drafter fuses its drafts with that.",
        )
    if engine.adaptive_verification:
        return Mode.ASIDE, "vLLM's adaptive verification is on, and chooses the depth itself."
    if engine.data_parallel:
        return Mode.FIXED, "Data-parallel ranks deadlock when they draft to different depths."
    if engine.operator_table:
        return Mode.ASIDE, "The speculative config has its own table of depth by batch size."
    return Mode.UNIFORM, "The whole batch is drafted to the depth that gives the most tokens a second."


def candidate_depths(ceiling: int, start_depth: int) -> tuple[int, ...]:
    """The depths that a whole batch may run at. Each costs graphs to capture and steps to measure."""
    depths = {0, min(start_depth, ceiling), ceiling}
    depth = 1
    while depth < ceiling:
        depths.add(depth)
        depth += max(1, depth // 2)
    return tuple(sorted(depths))


def depth_limit(policy: DepthPolicy, ceiling: int) -> int:
    """The deepest draft that the policy allows. Under a pin, that is the depth."""
    return min(limit for limit in (ceiling, policy.max_depth, policy.depth) if limit is not None)


def under_policy(state: GovernorState, policy: DepthPolicy) -> GovernorState:
    """The state as the next step will find it. An idle engine takes no step, yet its policy has changed."""
    ceiling = depth_limit(DepthPolicy(max_depth=policy.max_depth), state.ceiling)
    if policy.depth is None:
        return replace(state, ceiling=ceiling, depth=min(state.depth, ceiling))
    depth = min(policy.depth, ceiling)
    reason = f"The policy pins the depth at {policy.depth}"
    reason += "." if depth == policy.depth else f", and the ceiling is {ceiling}."
    return replace(state, mode=Mode.PINNED, reason=reason, ceiling=ceiling, depth=depth)
