"""The conditions that a step's time depends on, other than its drafts."""

from typing import NamedTuple

Cell = tuple[int, int]


class Load(NamedTuple):
    batch_size: int
    context_tokens: int
    """The mean over the batch."""

    @property
    def cell(self) -> Cell:
        """Loads in one cell share a cost model: batch sizes within 2x, contexts within 4x."""
        return self.batch_size.bit_length(), ((self.context_tokens // 1024).bit_length() + 1) // 2


def distance(a: Cell, b: Cell) -> int:
    return abs(a[0] - b[0]) + abs(a[1] - b[1])
