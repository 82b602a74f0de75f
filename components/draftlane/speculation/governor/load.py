"""The conditions that a step's time depends on, other than its drafts."""

from typing import NamedTuple

Cell = tuple[int, int]
"""Loads in one cell share a cost model: batch sizes within 2x, and contexts within 4x."""

SLACK = 1.25


class Load(NamedTuple):
    batch_size: int
    context_tokens: int
    """The mean over the batch."""


class CellTracker:
    """Keeps to its cell until the load is well outside it, so that a load on a border does not flap."""

    def __init__(self) -> None:
        self._cell = (0, 0)
        self._load = Load(1, 0)

    def __call__(self, load: Load) -> Cell:
        if load != self._load:
            self._load = load
            low, high = _cell(load, 1 / SLACK), _cell(load, SLACK)
            if not (low[0] <= self._cell[0] <= high[0] and low[1] <= self._cell[1] <= high[1]):
                self._cell = _cell(load, 1)
        return self._cell


def distance(a: Cell, b: Cell) -> int:
    return abs(a[0] - b[0]) + abs(a[1] - b[1])


def _cell(load: Load, scale: float) -> Cell:
    batch_size, kilotokens = round(load.batch_size * scale), int(load.context_tokens * scale) // 1024
    return (batch_size - 1).bit_length(), (kilotokens.bit_length() + 1) // 2
