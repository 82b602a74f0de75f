"""From trials to the figures of a row. Pure."""

import math
from collections.abc import Mapping, Sequence
from statistics import median, pstdev
from typing import Any

from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.load import Trial

# Student's t for 95%, by degrees of freedom. A count between two takes the wider.
_T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 11: 2.2, 15: 2.13, 30: 2.04}


def figures(trials: Mapping[int, Trial], baseline: Mapping[int, Trial], is_greedy: bool) -> dict[str, Any]:
    """Both are by round. Only rounds that both have run are compared."""
    pairs = [(trial, baseline[number]) for number, trial in trials.items() if number in baseline]
    own = [trial for trial, _ in pairs] or list(trials.values())
    answers = [answer for trial in own for answer in trial.answers]
    spec_decode = sum((answer.spec_decode for answer in answers), SpecDecodeStats())
    decoding = sum(answer.seconds - answer.ttft for answer in answers)
    found: dict[str, Any] = {
        "trials": len(own),
        "output_tok_s": rate(own),
        "ttft_ms": 1000 * median(answer.ttft for answer in answers),
        "tpot_ms": _share(1000 * decoding, sum(max(answer.tokens - 1, 0) for answer in answers)),
        "chunk_ms": _share(1000 * decoding, sum(max(answer.chunks - 1, 0) for answer in answers)),
        "mean_accepted_length": spec_decode.mean_accepted_length if spec_decode.steps else None,
        "acceptance_rate": _share(spec_decode.accepted, spec_decode.drafted),
        "per_position": tuple(count / spec_decode.steps for count in spec_decode.accepted_at if count),
    }
    if pairs:
        found["baseline_tok_s"] = rate([plain for _, plain in pairs])
        found["speedup_low"], found["speedup_high"] = interval(pairs)
    if pairs and is_greedy:
        both = [each for trial, plain in pairs for each in zip(trial.answers, plain.answers, strict=True)]
        found["agreement"] = sum(ours.text == theirs.text for ours, theirs in both) / len(both)
    return found


def interval(pairs: Sequence[tuple[Trial, Trial]]) -> tuple[float, float] | tuple[None, None]:
    """95% for the speed-up, by the jackknife over rounds. It covers both noise and the choice of prompts."""
    if len(pairs) < 2:
        return None, None
    width = student_t(len(pairs) - 1) * standard_error(pairs)
    return math.exp(log_speedup(pairs) - width), math.exp(log_speedup(pairs) + width)


def standard_error(pairs: Sequence[tuple[Trial, Trial]]) -> float:
    """Of `log_speedup`, by the jackknife."""
    without_each = [log_speedup([*pairs[:index], *pairs[index + 1 :]]) for index in range(len(pairs))]
    return math.sqrt(len(pairs) - 1) * pstdev(without_each)


def student_t(freedom: int) -> float:
    return _T[max(known for known in _T if known <= freedom)]


def log_speedup(pairs: Sequence[tuple[Trial, Trial]]) -> float:
    ours, theirs = zip(*pairs, strict=True)
    return math.log(rate(ours) / rate(theirs))


def rate(trials: Sequence[Trial]) -> float:
    return max(sum(trial.tokens for trial in trials), 1) / sum(trial.seconds for trial in trials)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
