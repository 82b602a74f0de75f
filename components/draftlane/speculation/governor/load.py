"""The conditions that a step's time depends on, other than its drafts."""

from typing import NamedTuple

LoadBucket = tuple[int, int]
"""Loads in one bucket share a cost model: batch sizes within 2x, and contexts within 4x."""

SLACK = 1.25


class Load(NamedTuple):
    batch_size: int
    context_tokens: int
    """The mean over the batch."""


class BucketTracker:
    """Keeps to its bucket until the load is well outside it, so that a load on a border does not flap."""

    def __init__(self) -> None:
        self._bucket = (0, 0)
        self._load = Load(1, 0)

    def __call__(self, load: Load) -> LoadBucket:
        if load != self._load:
            self._load = load
            low, high = _bucket(load, 1 / SLACK), _bucket(load, SLACK)
            if not (low[0] <= self._bucket[0] <= high[0] and low[1] <= self._bucket[1] <= high[1]):
                self._bucket = _bucket(load, 1)
        return self._bucket


def distance(a: LoadBucket, b: LoadBucket) -> int:
    return abs(a[0] - b[0]) + abs(a[1] - b[1])


def _bucket(load: Load, scale: float) -> LoadBucket:
    batch_size, kilotokens = round(load.batch_size * scale), int(load.context_tokens * scale) // 1024
    return (batch_size - 1).bit_length(), (kilotokens.bit_length() + 1) // 2
