"""Completes a chosen drafter into one that an engine can be built for: ceiling, first depth and options."""

from typing import Any

from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method, Speculation

# A fixed depth must verify whatever the lookup finds, so it wants long matches and short drafts. The
# governor lowers the depth when drafts are weak, so it can afford short matches and a high ceiling.
NGRAM_DEFAULTS = Speculation(
    method=Method.NGRAM,
    drafter=None,
    max_depth=32,
    start_depth=4,
    options={"prompt_lookup_min": 2, "prompt_lookup_max": 8},
)

_DEPTHS: dict[str, tuple[int, int]] = {
    Method.NGRAM: (NGRAM_DEFAULTS.start_depth, NGRAM_DEFAULTS.max_depth),
    Method.SUFFIX: (NGRAM_DEFAULTS.start_depth, 24),  # the depth of vLLM's suffix tree
    Method.DRAFT: (4, 6),
    # In AMD's study the best depth is 4 to 7 for MTP and EAGLE-3, and mostly 7 for block drafters.
    Method.MTP: (4, 7),
    Method.EAGLE3: (4, 7),
    Method.DFLASH: (7, 7),
    Method.DSPARK: (7, 7),
    "single_forward": (7, 7),  # vLLM's own defaults
    "double_forward": (15, 15),
}
"""The first depth and the ceiling, where neither a recipe nor the checkpoint gives them."""


def size_drafter(
    chosen: SpeculativeArgs, source: Checkpoint | None = None, published_depth: int | None = None
) -> Speculation:
    """`source` is the checkpoint that holds the drafter's weights, where there is one to look at."""
    method = Method(chosen.method)
    start, ceiling = _DEPTHS.get(method, (4, 4))
    if source:
        start = drafters.suggested_depth(source) or start
        if method.drafts_blocks:
            ceiling = drafters.block_depth(source, method) or ceiling
        elif method == "dfly" and (block := source.integer("dfly_block_size")):
            start = ceiling = block - 1
    start = published_depth or start

    modules = mtp.modules(source) if source and method is Method.MTP else 1
    if modules > 1:
        # vLLM runs several modules to the ceiling at any depth. Each was trained for one position.
        ceiling = chosen.depth or published_depth or modules
    elif method.drafts_to_the_ceiling:
        if not (source and drafters.needs_whole_block(source)):
            ceiling = chosen.depth or published_depth or ceiling
    else:
        ceiling = max(ceiling, start, chosen.depth or 0)
    if ceiling > modules:
        ceiling += -ceiling % modules  # up to a multiple
    ceiling = chosen.max_depth or ceiling

    options = _default_options(chosen, source) | dict(chosen.options)
    return Speculation(method, chosen.drafter, ceiling, min(chosen.depth or start, ceiling), options)


def _default_options(chosen: SpeculativeArgs, source: Checkpoint | None) -> dict[str, Any]:
    # Given one end of the lookup's range, vLLM uses it for both. Our other end would change that meaning.
    if chosen.method is Method.NGRAM and NGRAM_DEFAULTS.options.keys().isdisjoint(chosen.options):
        return dict(NGRAM_DEFAULTS.options)
    if source and source.config.get("speculators_model_type") == "peagle":
        return {"parallel_drafting": True}
    if chosen.method == "double_forward" and not (chosen.depth or chosen.max_depth):
        return {"speculator_options": {"ar_seed": True}}  # vLLM adds it only when it is told no depth.
    return {}
