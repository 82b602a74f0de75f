"""How likely a request's next drafted token is, given how its recent drafts have fared.

A request that is copying text has long runs of correctly predicted tokens, and one that is writing freely
has short ones. Its acceptance state is its present run length together with its trust, which remembers
earlier runs.
"""

from itertools import chain

import numpy as np

from draftlane.speculation.governor.kalman import Floats

RUN_LENGTHS = 33
"""Run lengths are counted from 0 to one less than this. Longer ones are all alike."""
TRUSTS = 6
STATES = TRUSTS * RUN_LENGTHS
"""A state is the integer trust * RUN_LENGTHS + run."""
INITIAL_STATE = TRUSTS // 2 * RUN_LENGTHS

WINDOW = 4096
"""Scores over which evidence fades. A request that changes its ways shows it sooner, in its state."""
PRIOR_TRIALS = 6.0

_TRUST, _RUN_LENGTH = np.divmod(np.arange(STATES), RUN_LENGTHS)
_BAND_STARTS = np.array([0, 1, 2, 3, 4, 6, 9, 14, 21, 32])
"""Run lengths in one band pool their evidence."""
_GROUP = _TRUST * len(_BAND_STARTS) + np.searchsorted(_BAND_STARTS, _RUN_LENGTH, side="right") - 1
_AFTER_MISS = RUN_LENGTHS * np.clip(np.maximum(_TRUST - 1, np.frexp(_RUN_LENGTH)[1]), 0, TRUSTS - 1)
"""Trust rises at once to the log of the run that ended, and otherwise falls a level with each miss."""

Score = tuple[int, int, bool]
"""Of one draft: the state before it, how many of its tokens came true, and whether the next was wrong."""


class RunLengthModel:
    def __init__(self, ceiling: int) -> None:
        run_lengths = np.minimum(_RUN_LENGTH[:, None] + np.arange(ceiling + 2), RUN_LENGTHS - 1)
        self.ahead = _TRUST[:, None] * RUN_LENGTHS + run_lengths
        """By state and number of further hits: the state after them."""
        self.after_hits: list[list[int]] = self.ahead.tolist()
        """The same as lists, which are faster to index one at a time."""
        self.after_miss: list[list[int]] = _AFTER_MISS[self.ahead].tolist()
        """By state and number of hits before the miss."""
        self._groups = _GROUP[self.ahead[:, :-1]]
        self._hits = np.zeros((TRUSTS, len(_BAND_STARTS)))
        self._misses = np.zeros_like(self._hits)
        self._visits = np.zeros(STATES)

    def learn(self, scores: list[Score]) -> None:
        if not scores:
            return
        state, hits, missed = np.fromiter(chain.from_iterable(scores), np.intp).reshape(-1, 3).T
        groups = self._groups[state]
        fade = np.exp(-len(scores) / WINDOW)
        for counts, seen in (
            (self._hits, groups[np.arange(groups.shape[1]) < hits[:, None]]),
            (self._misses, groups[missed == 1, hits[missed == 1]]),
            (self._visits, state),
        ):
            counts *= fade
            counts += np.bincount(seen, minlength=counts.size).reshape(counts.shape)

    def survival(self) -> Floats:
        """By state and position: the chance that a draft is right that far, up to one past the ceiling."""
        trials = self._hits + self._misses
        succession = (_BAND_STARTS + 1) / (_BAND_STARTS + 2)  # Laplace's rule, until there is evidence.
        by_band = (self._hits.sum(axis=0) + PRIOR_TRIALS * succession) / (trials.sum(axis=0) + PRIOR_TRIALS)
        chance: Floats = (self._hits + PRIOR_TRIALS * by_band) / (trials + PRIOR_TRIALS)
        return np.cumprod(chance.take(self._groups), axis=1, dtype=np.float64)

    def typical_survival(self) -> Floats | None:
        """By position, over the states that recent drafts were made in."""
        total = self._visits.sum()
        return self._visits @ self.survival()[:, :-1] / total if total else None
