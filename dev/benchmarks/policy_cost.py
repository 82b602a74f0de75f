"""Measures the CPU time that the governor's policy takes per step, in each of its modes.

    python dev/benchmarks/policy_cost.py [--batch-size 256] [--json]

The engine is simulated, and only the calls into the governor, its timer and its speedup meter are timed.
Every step has prefill and every request a draft, which is the most work.
"""

import argparse
import json
import random
import statistics
import time

import numpy as np

from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.base import Step
from draftlane.speculation.governor.create import create_governor
from draftlane.speculation.governor.load import Load
from draftlane.speculation.governor.modes import EngineTraits, candidate_depths
from draftlane.speculation.governor.plan import ChainOutcomes, DraftReport, Outlook
from draftlane.speculation.governor.speedup import SpeedupMeter
from draftlane.speculation.governor.timer import StepTimer
from draftlane.speculation.methods import NgramConfig

STEPS = 2000
CHANCE = 0.7
ENGINES = {
    "n-gram": (EngineTraits(asynchronous=True, free_drafts=True, ngram=NgramConfig()), NgramConfig.max_depth),
    "model": (EngineTraits(asynchronous=True), 7),
    "fused": (EngineTraits(asynchronous=True, ngram=NgramConfig()), 7),
}


def measure(engine: EngineTraits, ceiling: int, batch_size: int) -> list[float]:
    """Microseconds, for each step."""
    rng = random.Random(0)
    governor = create_governor(engine, candidate_depths(ceiling, 4), 4)
    settling_steps = 0 if engine.free_drafts else 1
    timer, meter = StepTimer(settling_steps), SpeedupMeter(settling_steps)
    load, request_ids = Load(batch_size, 512), [f"request-{index}" for index in range(batch_size)]
    survival = np.full(NgramConfig.max_depth, CHANCE, np.float32).cumprod()

    costs, now, width = [], 0.0, 0
    for _ in range(STEPS):
        runs = [int((rng.random() < survival).sum()) for _ in request_ids]
        sampled = [[1] * (1 + min(run, width)) for run in runs]
        chains = ChainOutcomes([min(run + 1, 4) for run in runs], [min(run, 4) for run in runs])
        report = DraftReport(outlook=Outlook(survival, 4.0, batch_size), chains=chains)
        drafted, verified = dict.fromkeys(request_ids, width), batch_size * width
        prefill = rng.randint(1, 1000)
        now += (0.02 + 2e-5 * (batch_size + verified + prefill)) * rng.gauss(1, 0.05)

        start = time.perf_counter()
        policy = meter.policy(DepthPolicy())
        depth = governor.choose(load, policy, ceiling)
        width = governor.plan(policy).width if engine.ngram else depth
        timing = timer.lap(now, depth, batch_size + verified, prefill, arrivals=1)
        step = Step(load, depth, timing.seconds, request_ids, sampled, drafted, verified, report=report)
        governor.observe(step._replace(prefill_seconds=timing.prefill_seconds))
        meter.observe(load, timing, verified, sum(map(len, sampled)) - batch_size, has_drafted=verified > 0)
        costs.append(1e6 * (time.perf_counter() - start))
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    results = {}
    for name, (engine, ceiling) in ENGINES.items():
        costs = measure(engine, ceiling, args.batch_size)
        results[name] = {"mean_us": statistics.fmean(costs), "p99_us": statistics.quantiles(costs, n=100)[-1]}
    if args.json:
        print(json.dumps(results, indent=2))
        return
    for name, result in results.items():
        print(f"{name:20} mean {result['mean_us']:4.0f} us   p99 {result['p99_us']:4.0f} us")


if __name__ == "__main__":
    main()
