"""What the trials of the GPU benchmark add up to. Pure."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.load import RequestResult, Trial
from draftlane.tuning.sweep.figures import log_speedup, rate, standard_error, student_t

OURS, PLAIN = "draftlane", "vllm"
LOOKUPS = ("ngram", "suffix", "adaptive")


@dataclass(frozen=True)
class LoggedTrial:
    """One arm's answers at one load. Every arm gets the same prompts in that round."""

    setting: Mapping[str, str]
    """The card, the versions and the workload. Trials add up only if it is the same."""
    arm: str
    round: int
    users: int
    tokens: list[int]
    seconds: list[float]
    """Both are by request. The seconds include the wait for the first token."""
    first_token_seconds: float
    """The median."""
    tokens_per_chunk: float


Requests = dict[tuple[int, int], Trial]
"""By round and position. Each is a trial of its own, so that intervals come from pairs of requests."""


def summarise(trials: Sequence[LoggedTrial]) -> dict[str, Any]:
    """An arm that ran a round twice counts with its later trial."""
    loads: dict[int, dict[str, Requests]] = defaultdict(lambda: defaultdict(dict))
    for trial in trials:
        for position, (tokens, seconds) in enumerate(zip(trial.tokens, trial.seconds, strict=True)):
            answer = RequestResult("", tokens, 0, 0.0, seconds, SpecDecodeStats())
            loads[trial.users][trial.arm][trial.round, position] = Trial((answer,), seconds)
    rows = [_row(users, arms) for users, arms in sorted(loads.items())]
    over_plain = [row["vs_plain"]["ratio"] for row in rows if row["vs_plain"]]
    over_lookup = [row["vs_best_lookup"]["ratio"] for row in rows if row["vs_best_lookup"]]
    return {
        "setting": trials[0].setting,
        "vs_plain": _geometric_mean(over_plain),
        "worst_vs_plain": min(over_plain, default=None),
        "vs_best_lookup": _geometric_mean(over_lookup),
        "loads": rows,
    }


def _row(users: int, arms: Mapping[str, Requests]) -> dict[str, Any]:
    over_plain = {arm: _speedup(requests, arms.get(PLAIN, {})) for arm, requests in arms.items()}
    ours_over = {arm: _speedup(arms.get(OURS, {}), arms[arm]) for arm in arms if arm.startswith(LOOKUPS)}
    compared = {arm: speedup for arm, speedup in ours_over.items() if speedup}
    best = min(compared, key=lambda arm: compared[arm]["ratio"], default=None)
    return {
        "users": users,
        "tokens_per_second": {arm: users * rate(list(requests.values())) for arm, requests in arms.items()},
        "over_plain": over_plain,
        "vs_plain": over_plain.get(OURS),
        "best_lookup": best,
        "vs_best_lookup": compared.get(best),
    }


def _speedup(ours: Requests, theirs: Requests) -> dict[str, Any] | None:
    """With its 95% interval, by the jackknife over the requests that both have answered."""
    pairs = [(ours[key], theirs[key]) for key in ours if key in theirs]
    if len(pairs) < 2:
        return None
    mean, width = log_speedup(pairs), student_t(len(pairs) - 1) * standard_error(pairs)
    return {"ratio": math.exp(mean), "interval": [math.exp(mean - width), math.exp(mean + width)]}


def _geometric_mean(ratios: Sequence[float]) -> float | None:
    return math.exp(fmean(map(math.log, ratios))) if ratios else None
