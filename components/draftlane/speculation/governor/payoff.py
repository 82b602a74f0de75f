"""The best depth for a request in each standing, given what a step and a token cost.

A streak ends where it ends, whatever the depth: the depth only decides how many steps it takes to get there
and how many tokens are verified in vain. With d tokens verified, the time to the end of the streak is

    T(standing) = step + d * token + P(d + 1 hits) * T(standing after d + 1 hits)

and the best depth minimises it. The simpler rule, most expected tokens per second in this one step, drafts
too deep: it pays now for the chance of a long streak, which the next step could follow once it is likely.
"""

import numpy as np

from draftlane.speculation.governor.kalman import Floats
from draftlane.speculation.governor.streaks import STANDINGS, STREAKS, Streaks

ROUNDS = 4


def best_depths(streaks: Streaks, entry: float, token: float, limit: int) -> tuple[list[int], Floats]:
    """By standing: the best depth, and the time that it saves over depth 0 if `entry` is paid anyway.

    Times are in units of the request's share of a step that verifies nothing.
    """
    survival = streaks.reach()[:, : limit + 1]
    following = streaks.ahead[:, 1 : limit + 2]
    step = 1 + entry + token * np.arange(limit + 1)
    step[0] = 1

    # The longest streak leads only to itself, so its time has a closed form. The others are iterated down
    # from there, which takes few rounds; from below it would take one for every token of the streak.
    longest = (step / (1 - survival[STREAKS - 1 :: STREAKS])).min(axis=1)
    to_end = longest.repeat(STREAKS)
    for _ in range(ROUNDS):
        times = to_end.take(following)
        times *= survival
        times += step
        depths = times.argmin(axis=1)
        to_end = times[np.arange(STANDINGS), depths]
    return depths.tolist(), times[:, 0] - to_end + entry
