"""The planner, against a fleet that is stepped in virtual time, one step and one token at a time."""

import heapq
import random
from collections import deque
from dataclasses import dataclass, replace

import numpy as np
import pytest

from draftlane.cluster.messages import REPORT_SECONDS, EngineStats, Lane, WorkerReport
from draftlane.cluster.policy import LanePolicy, parse_record
from draftlane.cluster.sizing import LanePlan, Targets
from draftlane.engines.base import EngineOutput, EngineRequest
from draftlane.frontend.admin.plan import Planner
from draftlane.frontend.registry import LaneRegistry
from draftlane.router.sizing.advice import Sizer, TooLittleData
from draftlane.router.sizing.measured import Sample, StepCost
from draftlane.worker.work_meter import WorkMeter

STEP, PER_REQUEST, PER_PROMPT_TOKEN = 0.02, 0.001, 0.0001
LANE = Lane(model="m", name="a", context_length=2**16)


@dataclass(frozen=True)
class Shape:
    rate: float = 8
    prompt: int = 1000
    answer: int = 80
    acceptance: float = 0.0
    slots: int = 64
    swing: float = 0.0
    """By which the rate rises and falls, every ten seconds."""
    targets: Targets = Targets(0.6, 0.04)  # noqa: RUF009


class Engine:
    def __init__(self):
        self.meter, self.requests, self.batch = WorkMeter(), [], []


def run(shape, count, seed=0, seconds=60):
    """The workers' samples, and whether the targets were met."""
    rng, engines = random.Random(seed), [Engine() for _ in range(count)]
    events, at = [(REPORT_SECONDS * tick, "report", 0) for tick in range(int(seconds / REPORT_SECONDS))], 0
    while (at := at + rng.expovariate(shape.rate * (1 + shape.swing * (-1) ** int(at / 10)))) < seconds:
        events.append((at, "arrival", 0))
    heapq.heapify(events)
    samples, ttfts, tpots, queue, backlog = [], [], [], deque(), 0
    while events:
        now, event, place = heapq.heappop(events)
        if event == "report":
            growth, backlog = len(queue) - backlog, len(queue)
            for name, engine in enumerate(engines):
                work = engine.meter.take()
                samples.append(Sample(now, str(name), work, work.arrivals + growth / count))
        elif event == "arrival":
            prompt, answer = (
                int(mean * rng.gammavariate(3, 1 / 3)) + 2 for mean in (shape.prompt, shape.answer)
            )
            queue.append(
                {"request": EngineRequest("", range(prompt), {}), "at": now, "all": answer, "done": 0}
            )
        else:
            engine = engines[place]
            for each in engine.batch:
                tokens = 1 + sum(rng.random() < shape.acceptance for _ in range(3)) if each["done"] else 1
                tokens = min(tokens, each["all"] - each["done"])
                each["done"] += tokens
                output = EngineOutput(
                    0, [0] * tokens, finish_reason="stop" if each["done"] == each["all"] else None
                )
                engine.meter.on_output(each["request"], output, len(engine.batch), now)
                each.setdefault("first", now)
                if output.finish_reason:
                    ttfts.append(each["first"] - each["at"])
                    tpots.append((now - each["first"]) / (each["all"] - 1))
                    engine.requests.remove(each)
                    engine.meter.end(each["request"])
            engine.batch = []
        while (
            queue
            and len((idlest := min(engines, key=lambda each: len(each.requests))).requests) < shape.slots
        ):
            idlest.requests.append(queue.popleft())
            idlest.meter.begin(idlest.requests[-1]["request"], now)
        for place, engine in enumerate(engines):
            if engine.requests and not engine.batch:
                engine.batch = list(engine.requests)
                prompts = sum(len(each["request"].prompt) for each in engine.batch if not each["done"])
                step = STEP + PER_REQUEST * len(engine.batch) + PER_PROMPT_TOKEN * prompts
                heapq.heappush(events, (now + step, "step", place))
    ttft, tpot = np.quantile([ttfts, tpots], 0.9, axis=1)
    return samples, ttft <= shape.targets.ttft_seconds and tpot <= shape.targets.tpot_seconds


def advise(shape, measured_on=3, scale=1, seconds=60):
    samples, _ = run(replace(shape, rate=shape.rate / scale), measured_on, seconds=seconds)
    return Sizer.of(samples, [], shape.slots, scale).advise(LanePlan("m", "a", {}), shape.targets)


@pytest.mark.parametrize(
    ("shape", "measured_on", "scale"),
    [
        (Shape(), 8, 1),
        (Shape(rate=12), 2, 3),
        (Shape(rate=12, slots=8), 1, 1),
        (Shape(rate=12, prompt=100, answer=200, slots=16), 3, 1),
        (Shape(swing=0.7), 3, 1),
        (Shape(rate=16, acceptance=0.6, targets=Targets(0.6, 0.02)), 3, 1),
        (Shape(rate=5, prompt=4000, answer=20, targets=Targets(1.2, 0.1)), 3, 1),
    ],
    ids=["oversized", "scaled", "overloaded", "few slots", "bursts", "speculation", "long prompts"],
)
def test_the_advice_meets_the_targets_and_two_workers_fewer_do_not(shape, measured_on, scale):
    count = advise(shape, measured_on, scale).aggregated.workers["agg"]
    assert run(shape, count, seed=1)[1]
    assert not run(shape, count - 2, seed=1)[1]


def test_the_fit_finds_what_a_step_costs():
    cost = StepCost.fit(run(Shape(), 3)[0])
    fitted = cost.fixed, cost.per_request, cost.per_prompt_token
    assert fitted == pytest.approx((STEP, PER_REQUEST, PER_PROMPT_TOKEN), rel=0.05)


def test_splitting_pays_only_where_prompts_hold_up_other_answers():
    assert advise(Shape(prompt=3000, targets=Targets(1.5, 0.03)), measured_on=6).splitting_pays
    assert not advise(Shape(prompt=20)).splitting_pays


def test_it_says_what_it_cannot_know_or_meet():
    with pytest.raises(TooLittleData, match="too little to go on"):
        advise(Shape(), seconds=5)
    plan = advise(Shape(targets=Targets(0.6, 0.01)))
    assert plan.aggregated is None and "An idle worker takes" in plan.problem
    light = Shape(rate=2, prompt=20, targets=Targets(1, 0.1))
    assert not advise(light).aggregated.is_extrapolated
    assert advise(replace(light, rate=60), scale=30).aggregated.is_extrapolated


async def desired(samples, policy, backlog_growth=0):
    registry = LaneRegistry(lambda: 0)
    planner = Planner(registry)
    for at, worker, work, _ in samples:
        stats = EngineStats(backlog=int(backlog_growth * at))
        report = WorkerReport(
            worker=worker, engine="sim", lane=LANE, work=work, stats=stats, max_batch_size=64
        )
        registry.on_report(report)
        planner.on_report(WorkerReport.model_validate_json(report.encode()), at)
    await planner.refresh({LANE.address: policy})
    return planner.desired.get(("m", "a", "agg"))


async def test_a_lane_with_targets_has_a_desired_size_that_counts_its_backlog():
    policy, (samples, _) = LanePolicy(ttft_seconds=0.6, tpot_seconds=0.04), run(Shape(), 3)
    steady = await desired(samples, policy)
    assert steady == advise(Shape()).aggregated.size
    assert await desired(samples, policy, backlog_growth=3) >= steady + 2
    assert await desired(samples, LanePolicy()) is None
    assert await desired(samples[:30], policy) is None
    assert await desired(run(Shape(rate=0.05), 3, seconds=120)[0], policy) == 1


def test_a_policy_that_was_stored_without_targets_has_none():
    assert parse_record(b'{"version": 1, "depth": 4}', "key").targets is None
