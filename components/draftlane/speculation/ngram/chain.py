"""A model drafter's tokens as a source for the mixer. It speaks for as long as the answer keeps to them."""

import math

import numpy as np
from numpy.typing import NDArray

from draftlane.speculation.ngram.corpus import NO_TOKEN
from draftlane.speculation.ngram.native import Record, kernel, struct

MAX_CHAIN = 32
CONFIDENCES = 12
"""Bin 0 means that none was given. The others are half a unit of log-odds wide, and bin 6 has even odds."""

CHAIN = struct(
    length=np.int32,
    position=np.int32,  # of the token that it expects next
    tokens=(np.int32, MAX_CHAIN),
    confidences=(np.uint8, MAX_CHAIN),
)


@kernel
def _confidence_bin(chance: float) -> int:
    if chance <= 0:
        return 0
    log_odds = math.log(chance / max(1 - chance, 1e-6))
    return min(max(round(2 * log_odds) + 6, 1), CONFIDENCES - 1)


@kernel
def start_chain(
    chain: Record, row: int, depth: int, tokens: NDArray[np.int64], confidences: NDArray[np.float32]
) -> None:
    chain.length = chain.position = 0
    for position in range(min(depth, MAX_CHAIN)):
        if tokens[row, position] < 0:
            return
        chain.tokens[position] = tokens[row, position]
        chain.confidences[position] = _confidence_bin(confidences[row, position]) if len(confidences) else 0
        chain.length += 1


@kernel
def expected_token(chain: Record) -> int:
    return int(chain.tokens[chain.position]) if chain.position < chain.length else NO_TOKEN


@kernel
def advance_chain(chain: Record, token: int) -> None:
    """After a miss `position` stays, so it counts the tokens that the model had right."""
    if token == expected_token(chain):
        chain.position += 1
    else:
        chain.length = chain.position
