"""Completes an ask into a drafter that an engine can be built for: its ceiling, first depth and options."""

from typing import Any

from draftlane.planning.checkpoints import drafters, mtp
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.governor.defaults import NGRAM_DEFAULTS
from draftlane.speculation.methods import Method, Speculation

_DEPTHS = {
    Method.NGRAM: (NGRAM_DEFAULTS.start_depth, NGRAM_DEFAULTS.max_depth),
    Method.SUFFIX: (NGRAM_DEFAULTS.start_depth, 24),  # the depth of vLLM's suffix tree
    Method.DRAFT: (4, 6),
    # In AMD's study the best depth is 4 to 7 for MTP and EAGLE-3, and mostly 7 for block drafters.
    Method.MTP: (4, 7),
    Method.EAGLE3: (4, 7),
    Method.DFLASH: (7, 7),
    Method.DSPARK: (7, 7),
}
"""The first depth and the ceiling, where neither a recipe nor the checkpoint gives them."""


def size(
    method: Method, ask: SpeculativeArgs, source: Checkpoint | None = None, published_depth: int | None = None
) -> Speculation:
    """`source` is the checkpoint that holds the drafter's weights, where there is one to look at."""
    start, ceiling = _DEPTHS[method]
    if source and method.drafts_blocks:
        ceiling = drafters.block_depth(source, method) or ceiling
    start = published_depth or (drafters.suggested_depth(source) if source else None) or start

    if method.drafts_to_the_ceiling:
        ceiling = ask.depth or published_depth or ceiling
    else:
        ceiling = max(ceiling, start, ask.depth or 0)
    if source and method is Method.MTP:
        ceiling += -ceiling % mtp.modules(source)
    ceiling = ask.max_depth or ceiling

    options = _default_options(method, ask, source) | dict(ask.options)
    return Speculation(method, ask.drafter, ceiling, min(ask.depth or start, ceiling), options)


def _default_options(method: Method, ask: SpeculativeArgs, source: Checkpoint | None) -> dict[str, Any]:
    # Given one end of the lookup's range, vLLM uses it for both. Our other end would change that meaning.
    if method is Method.NGRAM and not NGRAM_DEFAULTS.options.keys() & ask.options.keys():
        return dict(NGRAM_DEFAULTS.options)
    if source and source.config.get("speculators_model_type") == "peagle":
        return {"parallel_drafting": True}
    return {}
