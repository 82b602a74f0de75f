#!/usr/bin/env python
"""The router's time for a pick, and its memory, with 500 simulated workers in 10 lanes.

It drives the router's service over the in-memory bus, so parsing is counted and the network is not.
"""

import asyncio
import json
import time
from random import Random
from statistics import quantiles

import psutil

from draftlane.cluster.bus import MemoryBus
from draftlane.cluster.latency import KindLatency, LatencyModel
from draftlane.cluster.messages import (
    PICKS,
    REPORT_SECONDS,
    ROUTED,
    EngineStats,
    Lane,
    Pick,
    PickRequest,
    Routed,
    RoutingFeatures,
    WorkerReport,
)
from draftlane.router.service import start_router

LANES = [
    Lane(model="m", name=f"eagle3-{number}", method="eagle3", context_length=8192) for number in range(10)
]
WORKERS, PICKS_A_STAGE, STAGES = 500, 50_000, 8
KINDS = [
    size + form for size in ("short", "medium", "long", "huge") for form in ("", "+tools", "+structured")
]


def report(worker: int, chance: Random) -> WorkerReport:
    steps = tuple((2.0**power, 0.01 + 0.002 * power * chance.uniform(1, 2)) for power in range(8))
    latency = LatencyModel(steps, {kind: KindLatency(300, chance.uniform(1, 4), 0.1) for kind in KINDS})
    load = EngineStats(running=chance.randrange(100))
    return WorkerReport(
        worker=str(worker),
        engine="sim",
        lane=LANES[worker % len(LANES)],
        max_batch_size=256,
        latency=latency,
        stats=load,
    )


async def main() -> None:
    chance, bus = Random(0), MemoryBus()
    await start_router(bus)
    reports = [
        (each.subject, each.encode()) for each in (report(worker, chance) for worker in range(WORKERS))
    ]
    sent, began = -WORKERS, time.monotonic()
    p99, memory = [], []
    for _ in range(STAGES):
        seconds = []
        for _ in range(PICKS_A_STAGE):
            needs = RoutingFeatures(model="m", kind=chance.choice(KINDS), conversation=chance.getrandbits(56))
            question = PickRequest(features=needs, candidates=tuple(LANES)).encode()
            start = time.perf_counter()  # Before the reports that are due: a pick waits behind them.
            while sent < (time.monotonic() - began) * WORKERS / REPORT_SECONDS:
                await bus.publish(*reports[sent % WORKERS])
                sent += 1
            answer = await bus.request(PICKS, question, timeout=1)
            seconds.append(time.perf_counter() - start)
            await bus.publish(
                ROUTED, Routed(features=needs, lane=Pick.model_validate_json(answer or b"").lanes[0]).encode()
            )
        p99.append(1e3 * quantiles(seconds, n=100)[98])
        memory.append(psutil.Process().memory_info().rss / 1e6)
    print(json.dumps({"p99_ms": p99, "memory_mb": memory, "picks_a_stage": PICKS_A_STAGE}, indent=2))


if __name__ == "__main__":
    asyncio.run(main())
