"""The weights that a new drafter starts with, in log-odds."""

from numpy.typing import ArrayLike

from draftlane.speculation.ngram import features

PRIORS: dict[features.Table, ArrayLike] = {
    features.BY_BACKERS: [-3.0] * 8,
    features.BY_CHANCE: [[0.18 * step for step in range(12)]] * 3,
    features.BY_LONGEST_MATCH: [[0.08 * step for step in range(12)]] * 3,
    features.BY_CURSOR_RUN: [[0.15 * step for step in range(13)]] * 3,
    features.BY_CURSOR_CREDIT: [[0.12 * step for step in range(13)]] * 3,
}
