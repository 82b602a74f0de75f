"""The smallest fleet that meets the targets, aggregated or split."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from draftlane.cluster.sizing import Fleet, LanePlan, RequestSize, Targets
from draftlane.errors import DraftlaneError
from draftlane.router.sizing.measured import Sample, StepCost, Traffic
from draftlane.router.sizing.replay import Latency, Pool

MIN_SECONDS, MIN_REQUESTS = 15, 30
HEADROOM, STANDARD_ERRORS = 0.05, 3
"""It plans for this much more traffic: a share, and what a count of so few requests may be off by."""
LEAST_SLACK = 0.05
"""Of each target, for an idle worker. With less, every request would need a worker to itself."""
TRUSTED_GROWTH = 3
"""Of the largest batch that was measured."""


class TooLittleData(DraftlaneError):
    pass


@dataclass(frozen=True)
class Sizer:
    whole: Pool
    prefill: Pool
    decode: Pool
    requests_per_second: float

    @classmethod
    def of(
        cls, samples: Sequence[Sample], prefill_samples: Sequence[Sample], slots: int, scale: float
    ) -> Self:
        """Until a lane is split, nothing shows what moving KV costs, so that is taken as free."""
        ended = sum(len(each.work.ended) for each in samples)
        seconds = samples[-1].at - samples[0].at if samples else 0
        cost, prefill_cost = StepCost.fit(samples), StepCost.fit(prefill_samples)
        if seconds < MIN_SECONDS or ended < MIN_REQUESTS or cost is None:
            raise TooLittleData(
                f"There is too little to go on: {ended} answers in {seconds:.0f} s. It takes at least "
                f"{MIN_REQUESTS}, spread over {MIN_SECONDS} s. Send it typical traffic, and ask again."
            )
        if prefill_cost:
            whole_cost, decode_cost = replace(cost, per_prompt_token=prefill_cost.per_prompt_token), cost
        else:
            whole_cost, decode_cost = cost, replace(cost, per_prompt_token=0)
        seen = Traffic.of(samples, prefill_samples)
        margin = HEADROOM + STANDARD_ERRORS / math.sqrt(max(seen.requests, ended))
        traffic = replace(seen, scale=scale * (1 + margin))
        prompts = replace(traffic, sizes=[RequestSize(size.prompt_tokens, 0, 0) for size in traffic.sizes])
        return cls(
            Pool(traffic, whole_cost, slots),
            Pool(prompts, prefill_cost or cost, math.inf),
            Pool(traffic, decode_cost, slots),
            scale * seen.requests / seen.seconds,
        )

    def advise(self, plan: LanePlan, targets: Targets) -> LanePlan:
        aggregated, split = self.aggregated(targets), self.split(targets)
        plan = replace(plan, requests_per_second=self.requests_per_second)
        if aggregated is None:
            idle = self.whole.unloaded()
            problem = (
                f"The targets leave no room for load. An idle worker takes {1000 * idle.ttft:.0f} ms to the "
                f"first token, and {1000 * idle.tpot:.1f} ms for each later one."
            )
            return replace(plan, problem=problem)
        pays = split is not None and split.size < aggregated.size
        return replace(plan, aggregated=aggregated, split=split, splitting_pays=pays)

    def aggregated(self, targets: Targets) -> Fleet | None:
        """None if no number of workers would do."""
        if not _meets(self.whole.unloaded(), targets, LEAST_SLACK):
            return None
        count, latency = _fewest(self.whole, targets)
        return Fleet({"agg": count}, latency.ttft, latency.tpot, self._is_extrapolated(latency))

    def split(self, targets: Targets) -> Fleet | None:
        """Decode workers may use half of the time that there is to spare, and prefill gets the rest."""
        idle, ttft = self.decode.unloaded(), targets.ttft_seconds
        spare = ttft - self.prefill.unloaded().ttft - idle.ttft
        if spare < LEAST_SLACK * ttft or not _meets(idle, targets, LEAST_SLACK):
            return None
        decoders, decode = _fewest(self.decode, replace(targets, ttft_seconds=idle.ttft + spare / 2))
        prefillers, prefill = _fewest(self.prefill, replace(targets, ttft_seconds=ttft - decode.ttft))
        workers = {"prefill": prefillers, "decode": decoders}
        return Fleet(workers, prefill.ttft + decode.ttft, decode.tpot, self._is_extrapolated(decode))

    def _is_extrapolated(self, latency: Latency) -> bool:
        return latency.batch_size > TRUSTED_GROWTH * self.whole.cost.largest_batch


def _meets(latency: Latency, targets: Targets, slack: float = 0) -> bool:
    return max(latency.ttft / targets.ttft_seconds, latency.tpot / targets.tpot_seconds) <= 1 - slack


def _fewest(pool: Pool, targets: Targets) -> tuple[int, Latency]:
    replay = cache(pool.replay)
    low = high = int(pool.saturated()) + 1
    while not _meets(replay(high), targets):
        low, high = high + 1, 2 * high
    count = bisect_left(range(high), True, low, key=lambda count: _meets(replay(count), targets))
    return count, replay(count)
