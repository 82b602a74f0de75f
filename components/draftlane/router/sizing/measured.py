"""A lane's traffic and its workers' speed, from their reports."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from draftlane.cluster.messages import REPORT_SECONDS
from draftlane.cluster.sizing import RequestSize, Work

SPREAD_SECONDS = 2.0
"""More traffic has the same bursts, but not the same coincidences. So a copy arrives up to this far off."""


class Sample(NamedTuple):
    at: float
    worker: str
    work: Work
    offered: float
    """The requests that it took, and the growth of the queues before it. So it can exceed what was served."""


@dataclass(frozen=True)
class StepCost:
    """In seconds. A request's part includes drafting and verifying, at the depths that were in use."""

    fixed: float
    per_request: float
    per_prompt_token: float
    largest_batch: float
    """That was measured."""

    def seconds(self, batch_size: int, prompt_tokens: int = 0) -> float:
        return self.fixed + self.per_request * batch_size + self.per_prompt_token * prompt_tokens

    @classmethod
    def fit(cls, samples: Sequence[Sample]) -> Self | None:
        """Non-negative least squares. With three terms, it can try each subset of them."""
        rows = np.array(list(_spans(samples)))
        if len(rows) < 10:
            return None
        work, seconds, fits = rows[:, :3], rows[:, 3], []
        for terms in (list(each) for count in (1, 2, 3) for each in combinations(range(3), count)):
            costs = np.zeros(3)
            costs[terms] = np.linalg.lstsq(work[:, terms], seconds, rcond=None)[0]
            if costs.min() >= 0 and costs[:2].any():
                fits.append((np.linalg.norm(work @ costs - seconds), costs.tolist()))
        fixed, per_request, per_prompt_token = min(fits)[1]
        batches = (each.work.request_steps / each.work.steps for each in samples if each.work.steps)
        return cls(fixed, per_request, per_prompt_token, max(batches))


def _spans(samples: Sequence[Sample]) -> Iterator[np.ndarray]:
    """Tokens are counted some time after the work on them, and a long prompt only at its end.

    So each span of a worker's reports is as long as can be afforded, and ends with a prompt.
    """
    least_seconds = min(sum(each.work.seconds for each in samples) / 40, 5)
    spans: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(4))
    for _, worker, work, _ in samples:
        spans[worker] += (work.steps, work.request_steps, work.prompt_tokens, work.seconds)
        if work.prompt_tokens and spans[worker][3] >= least_seconds:
            yield spans.pop(worker)


@dataclass(frozen=True)
class Traffic:
    seconds: float
    offered: Sequence[tuple[float, float]]
    """When, and how many requests."""
    sizes: Sequence[RequestSize]
    scale: float = 1.0

    @classmethod
    def of(cls, samples: Sequence[Sample], prefill_samples: Sequence[Sample]) -> Self:
        offered = sorted((each.at, each.offered) for each in (*samples, *prefill_samples))
        sizes = [size for each in samples for size in each.work.ended]
        return cls(offered[-1][0] - offered[0][0] + REPORT_SECONDS, offered, sizes)

    @property
    def requests(self) -> float:
        return self.scale * max(sum(count for _, count in self.offered), 0)

    def arrivals(self, share: float) -> list[tuple[float, RequestSize]]:
        """That share of the requests, in order. The same question always gets the same answer."""
        rng, times, owed, copies = random.Random(0), [], 0.0, share * self.scale
        for at, count in self.offered:
            owed += count * copies
            while owed >= 1:
                owed -= 1
                is_copy = rng.random() * copies > 1
                offset = rng.uniform(-SPREAD_SECONDS, SPREAD_SECONDS) if is_copy else 0
                times.append(at - rng.uniform(0, REPORT_SECONDS) + offset)
        sizes = rng.sample([*self.sizes] * (len(times) // len(self.sizes) + 1), len(times))
        return list(zip(sorted(times), sizes, strict=True))
