"""The measured cost of verifying, in the units that the n-gram drafter decides in.

The unit is a request-step: one request's equal share of a step that verifies no n-gram draft.
"""

import math
from typing import NamedTuple

from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.token_cost import TOKEN_MARKUP, TokenCost

LEAST_PRICE = 0.01
"""Noise can make a token look free, and then any guess would be verified."""
PRIOR_PRICE = 0.15
PRIOR_PRICE_PER_REQUEST = 0.003
"""Until steps have been timed. On an H100 a token adds 0.3% to the step of an 8B model (arXiv 2601.11580)."""


class Quote(NamedTuple):
    token: float
    """For each token verified."""
    entry: float
    """For verifying at all, which the batch's drafts must repay together. It includes losing a full graph."""


def quote(cost: TokenCost, load: Load, drafter_depth: int) -> Quote:
    """Call it once a step. Now and then `entry` is infinite, so that a step without drafts gets timed."""
    prices = cost.optimistic_prices(load, drafter_depth)
    if prices is None or not cost.is_settled:
        return Quote(PRIOR_PRICE + PRIOR_PRICE_PER_REQUEST * load.batch_size, 0.0)
    request_step = prices.step / load.batch_size
    token = max(prices.token / request_step, LEAST_PRICE)
    if load.batch_size > 1:
        token *= TOKEN_MARKUP
    if cost.wants_baseline(load):
        return Quote(token, math.inf)
    return Quote(token, prices.entry / request_step)
