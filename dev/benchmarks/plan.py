"""Does the fleet that `draftlane plan` advises meet its targets, and how much smaller could it be?

For each shape of traffic, simulated workers are measured and the planner is asked. Its fleet then gets new
traffic of that shape, and loses a worker at a time until it misses a target.
"""

import argparse
import asyncio
import json
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from statistics import quantiles

import fleet

from draftlane.cli.table import table
from tests.support.processes import Cluster, Process, draftlane, wait_for

ENGINE = ("--sim-step-ms", 40, "--sim-token-ms", 1, "--sim-prefill-ms", 0.25, "--max-num-seqs", 24)


@dataclass(frozen=True)
class Shape:
    name: str
    rate: Callable[[float], float]
    """Requests a second, at each second."""
    sizes: Callable[[random.Random], tuple[float, float]]
    """The tokens of a prompt and of its answer."""
    flags: tuple[object, ...]
    ttft: float
    tpot: float
    measured_on: dict[str, int]
    scale: int = 1
    """It is measured with so many times less traffic."""


SHAPES = (
    Shape(
        "chat",
        rate=lambda _: 15,
        sizes=lambda rng: (min(rng.lognormvariate(5.3, 0.8), 4000), min(rng.lognormvariate(4.2, 0.5), 200)),
        flags=("--speculate", "ngram", "--depth", 3, "--sim-acceptance", 0.6),
        ttft=0.5,
        tpot=0.045,
        measured_on={"agg": 2},
        scale=3,
    ),
    Shape(
        "bursts",
        rate=lambda second: 18 if second % 10 < 3 else 4,
        sizes=lambda rng: (rng.choice((150, 150, 150, 1200)), rng.uniform(10, 40)),
        flags=("--speculate", "off"),
        ttft=0.8,
        tpot=0.09,
        measured_on={"agg": 1},
    ),
    Shape(
        "documents",
        rate=lambda _: 5,
        sizes=lambda rng: (rng.uniform(800, 2400), rng.uniform(30, 70)),
        flags=("--speculate", "off"),
        ttft=1.3,
        tpot=0.05,
        measured_on={"prefill": 3, "decode": 2},
    ),
)


def arrivals(shape: Shape, seconds: float, scale: int, rng: random.Random) -> Iterator[float]:
    """A Poisson process, thinned from one at the peak rate."""
    at, peak = 0.0, max(map(shape.rate, range(60)))
    while (at := at + rng.expovariate(peak / scale)) < seconds:
        if rng.random() < shape.rate(at) / peak:
            yield at


async def offer(url: str, shape: Shape, seconds: float, scale: int, seed: int) -> list[fleet.Reply]:
    """Requests arrive on time, however slow the answers are."""
    rng = random.Random(seed)

    async def ask(at: float, prompt: float, answer: float) -> fleet.Reply:
        await asyncio.sleep(at)
        text = f"{at} {scale} {seed} " + "word " * int(prompt)
        return await fleet.ask(client, url, fleet.chat(text, int(answer) + 1, model=shape.name))

    async with fleet.session() as client:
        times = list(arrivals(shape, seconds, scale, rng))
        return await asyncio.gather(*(ask(at, *shape.sizes(rng)) for at in times))


class Lane:
    def __init__(self, cluster: Cluster, shape: Shape) -> None:
        self._cluster, self._shape = cluster, shape
        self._workers: dict[str, list[Process]] = {role: [] for role in shape.measured_on}

    def resize(self, counts: dict[str, int]) -> None:
        flags = ("--engine", "sim", "--served-model-name", self._shape.name, *ENGINE, *self._shape.flags)
        for role, workers in self._workers.items():
            while len(workers) > counts[role]:
                workers.pop().stop()
            while len(workers) < counts[role]:
                workers.append(self._cluster.worker(*flags, "--role", role))
        if any(counts.values()):
            wait_for(lambda: self._listed() == counts, f"the workers {counts}", seconds=300)

    def _listed(self) -> dict[str, int] | None:
        for lane in self._cluster.front.lanes():
            if lane["model"] == self._shape.name and lane["ready"]:
                prefill = {"prefill": len(lane["prefill_workers"])} if lane["prefill_workers"] else {}
                return prefill | {lane["role"]: len(lane["workers"])}
        return None


async def measure(url: str, shape: Shape, seconds: float, seed: int) -> dict:
    """The planner is asked while the traffic still flows."""
    targets = ("--ttft", f"{shape.ttft}s", "--tpot", f"{shape.tpot}s", "--scale", shape.scale)
    traffic = asyncio.create_task(offer(url, shape, 2 * seconds, shape.scale, seed))
    await asyncio.sleep(seconds)
    printed = await asyncio.to_thread(draftlane, "plan", "--url", url, *targets, "--json")
    traffic.cancel()
    (plan,) = (lane for lane in json.loads(printed.stdout)["lanes"] if lane["model"] == shape.name)
    assert not plan["problem"], plan["problem"]
    return plan["split" if "decode" in shape.measured_on else "aggregated"]


def judge(cluster: Cluster, shape: Shape, seconds: float, seed: int) -> bool:
    lane, url = Lane(cluster, shape), cluster.front.url
    lane.resize(shape.measured_on)
    advice = asyncio.run(measure(url, shape, 1.5 * seconds, seed))
    advised = advice["workers"]
    rows = [
        [
            "expected",
            advised,
            f"{1000 * advice['ttft_seconds']:.0f}",
            f"{1000 * advice['tpot_seconds']:.1f}",
            "",
        ]
    ]

    def meets(counts: dict[str, int]) -> bool:
        lane.resize(counts)
        replies = asyncio.run(offer(url, shape, seconds, 1, seed + 1))
        assert all(reply.status == 200 for reply in replies), "a request failed"
        ttft = quantiles([each.first_seconds for each in replies], n=10)[-1]
        tpot = quantiles([(each.seconds - each.first_seconds) / (each.tokens - 1) for each in replies], n=10)[
            -1
        ]
        is_met = ttft <= shape.ttft and tpot <= shape.tpot
        rows.append(
            ["measured", counts, f"{1000 * ttft:.0f}", f"{1000 * tpot:.1f}", "meets" if is_met else "misses"]
        )
        return is_met

    is_enough, spare = meets(advised), dict.fromkeys(advised, 0)
    for role, count in advised.items():
        while spare[role] < min(2, count - 1) and meets(advised | {role: count - spare[role] - 1}):
            spare[role] += 1
    lane.resize(dict.fromkeys(advised, 0))
    has_passed = is_enough and max(spare.values()) <= 1
    print(f"{shape.name}: {'passed' if has_passed else 'FAILED'}, with spare workers {spare}")
    head = [
        ["", "workers", "p90 TTFT, ms", "p90 TPOT, ms", ""],
        ["target", "", 1000 * shape.ttft, 1000 * shape.tpot, ""],
    ]
    print(table([*head, *rows], "  "), end="\n\n")
    return has_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seconds", type=float, default=20, help="of each trial; measuring takes half as long again"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", nargs="+", choices=[shape.name for shape in SHAPES])
    args, passed = parser.parse_args(), []
    output = sys.stdout
    with fleet.cluster() as cluster, redirect_stdout(output):
        cluster.front = cluster.frontend()
        wait_for(lambda: "listening" in cluster.front.log, "the frontend", seconds=300)
        for shape in SHAPES:
            if shape.name in (args.shapes or [shape.name]):
                passed.append(judge(cluster, shape, args.seconds, args.seed))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
