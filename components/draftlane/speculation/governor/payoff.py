"""The best depth for a request in each state, given what a step and a token cost.

A run ends where it ends, whatever the depth: the depth only decides how many steps it takes to get there
and how many tokens are verified in vain. With d tokens verified, the time to the end of the run is

    T(state) = step + d * token + P(d + 1 hits) * T(state after d + 1 hits)

and the best depth minimises it. The simpler rule, most expected tokens per second in this one step, drafts
too deep: it pays now for the chance of a long run, which the next step could follow once it is likely.
"""

import numpy as np

from draftlane.speculation.governor.kalman import Floats
from draftlane.speculation.governor.run_lengths import RUN_LENGTHS, STATES, RunLengthModel

ROUNDS = 4


def best_depths(
    run_lengths: RunLengthModel, entry: float, token: float, limit: int
) -> tuple[list[int], Floats]:
    """By state: the best depth, and the time that it saves over depth 0 if `entry` is paid anyway.

    Times are in units of the request's share of a step that verifies nothing.
    """
    survival = run_lengths.survival()[:, : limit + 1]
    following = run_lengths.ahead[:, 1 : limit + 2]
    step = 1 + entry + token * np.arange(limit + 1)
    step[0] = 1

    # The longest run leads only to itself, so its time has a closed form. The others are iterated down
    # from there, which takes few rounds; from below it would take one for every token of the run.
    longest = (step / (1 - survival[RUN_LENGTHS - 1 :: RUN_LENGTHS])).min(axis=1)
    to_end = longest.repeat(RUN_LENGTHS)
    for _ in range(ROUNDS):
        times = to_end.take(following)
        times *= survival
        times += step
        depths = times.argmin(axis=1)
        to_end = times[np.arange(STATES), depths]
    return depths.tolist(), times[:, 0] - to_end + entry
