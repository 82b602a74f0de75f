"""What a step produced for a batch, in the arrays that the kernels read. It does not load numba."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

NO_CHAINS = np.zeros((0, 0), np.int64)
NO_CONFIDENCES = np.zeros((0, 0), np.float32)


class Sampled(NamedTuple):
    request_ids: Sequence[str]
    counts: NDArray[np.int32]
    """How many tokens each request got. It is 0 in the middle of a prompt."""
    tokens: NDArray[np.int64]
    """[request, position]: the accepted draft, and then the target's own token."""
    chain_depth: int = 0
    chains: NDArray[np.int64] = NO_CHAINS
    """[request, position]: what a model drafter expects next. A negative token ends a chain early."""
    confidences: NDArray[np.float32] = NO_CONFIDENCES
    """Its own chance for each token of a chain, if it gives one. The mixer calibrates them."""

    @classmethod
    def of(
        cls, request_ids: Sequence[str], tokens: Sequence[Sequence[int]], chains: Sequence[Sequence[int]] = ()
    ) -> Self:
        counts = np.fromiter(map(len, tokens), np.int32, len(request_ids))
        padded = _matrix(chains) if chains else NO_CHAINS
        return cls(request_ids, counts, _matrix(tokens), padded.shape[1], padded)


def _matrix(rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    width = max(map(len, rows), default=0)
    return np.array([[*row, *[-1] * (width - len(row))] for row in rows], np.int64).reshape(len(rows), width)
