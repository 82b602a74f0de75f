"""How much of a request's `prediction` appeared in its answer. Pure, and linear in the length of both.

This is greedy string tiling with two fixed lengths. Runs of tokens are matched wherever they stand, so an
insertion, a deletion or a preamble loses only itself. No token of either text is matched twice.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property

LONG_RUN = 16
"""These are matched first, so that a common phrase cannot take tokens out of a longer passage."""
MIN_RUN = 3
"""Any two texts share shorter runs by chance."""


class Prediction:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens

    def accepted(self, answer: Sequence[int]) -> int:
        """The number of its tokens that are in `answer`. Only the first call pays for its length."""
        tiling = _Tiling(self.tokens, answer)
        return sum(tiling.cover(index) for index in self._indexes)

    @cached_property
    def _indexes(self) -> list["_RunIndex"]:
        if not self.tokens:
            return []
        return [_RunIndex(self.tokens, min(length, len(self.tokens))) for length in (LONG_RUN, MIN_RUN)]


class _RunIndex:
    """Where each run of one length starts. Hash chains, since a list for each would busy the collector."""

    def __init__(self, tokens: Sequence[int], length: int) -> None:
        self.length = length
        self.first: dict[bytes, int] = {}
        self.following: list[int | None] = [None] * len(tokens)
        runs = list(_runs(tokens, length))
        for start in reversed(range(len(runs))):
            self.following[start] = self.first.get(runs[start])
            self.first[runs[start]] = start


class _Tiling:
    """Which tokens of a prediction and of one answer have been matched."""

    def __init__(self, prediction: Sequence[int], answer: Sequence[int]) -> None:
        self._prediction, self._answer = prediction, answer
        self._prediction_used, self._answer_used = bytearray(len(prediction)), bytearray(len(answer))

    def cover(self, index: _RunIndex) -> int:
        """Matches the unused runs of the index's length or more. Returns how many tokens they hold."""
        covered = 0
        cursors: dict[bytes, int | None] = {}  # So that no chain is walked twice.
        for position, run in enumerate(_runs(self._answer, index.length)):
            if any(self._answer_used[position : position + index.length]):
                continue
            start = cursors.get(run, index.first.get(run))
            while start is not None and any(self._prediction_used[start : start + index.length]):
                start = index.following[start]
            cursors[run] = start
            if start is not None:
                covered += self._match(start, position)
        return covered

    def _match(self, start: int, position: int) -> int:
        """Marks tokens from these places in the prediction and the answer, for as long as they agree."""
        longest = min(len(self._prediction) - start, len(self._answer) - position)
        for offset in range(longest):
            predicted, answered = start + offset, position + offset
            is_used = self._prediction_used[predicted] or self._answer_used[answered]
            if is_used or self._prediction[predicted] != self._answer[answered]:
                return offset
            self._prediction_used[predicted] = self._answer_used[answered] = True
        return longest


def _runs(tokens: Sequence[int], length: int) -> Iterator[bytes]:
    """The run that starts at each position."""
    packed = array("I", tokens)
    for start in range(len(tokens) - length + 1):
        yield packed[start : start + length].tobytes()
