"""Holds the `speedup` in `draftlane status` to what clients measure.

    python dev/benchmarks/speedup.py                             # the simulated engine
    python dev/benchmarks/speedup.py --prompts DIR/code.jsonl    # vLLM

Each case has two workers, which take turns: the one under test, and its twin at depth 0. So the first has
only its own baselines. Clients keep the load steady, and count tokens once every prompt has been read.
"""

import argparse
import asyncio
import itertools
import json
import math
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import fleet
from overhead import ENGINE

from draftlane.client import Client, connect
from draftlane.frontend.window import WINDOW_SECONDS
from draftlane.tuning.prompts import BUILT_IN, Prompt, PromptFile, read_prompts
from draftlane.tuning.sweep.figures import student_t

MAX_TOKENS = 1500
WARM_UP_SECONDS = 300


@dataclass(frozen=True)
class Case:
    depth: str
    clients: int
    flags: tuple[str, ...]


SIMULATED = [
    Case("16", 8, ("--engine", "sim", "--sim-token-ms", "2")),
    Case("auto", 8, ("--engine", "sim", "--sim-token-ms", "2")),
    Case("4", 1, ("--engine", "sim", "--sim-step-ms", "20")),
    Case("auto", 32, ("--engine", "sim", "--sim-step-ms", "60", "--sim-token-ms", "0.5")),
]


@dataclass(frozen=True)
class Result:
    case: Case
    reported: float
    measured: float
    """Both are geometric means over the rounds."""
    low: float
    high: float
    """The 95% interval of `measured`."""
    rounds: list[tuple[float, float]]
    """What was reported and what was measured in each."""


class Stream:
    """One client, which asks again whenever its answer ends."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []
        """For each chunk after an answer's first, the seconds since the one before, and its tokens."""

    async def run(self, client: Client, model: str, prompt: Prompt) -> None:
        options = {"model": model, "max_tokens": MAX_TOKENS, "temperature": 0, "ignore_eos": True}
        options |= {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}
        while True:
            then, had = 0.0, 0
            async with aclosing(client.events(*prompt.request(options))) as events:
                async for event in events:
                    now, tokens = time.perf_counter(), event["usage"]["completion_tokens"]
                    if tokens > had > 0:
                        self.arrivals.append((now - then, tokens - had))
                    if tokens > had:
                        then, had = now, tokens


@asynccontextmanager
async def decoding(client: Client, model: str, prompts: Sequence[Prompt]) -> AsyncIterator[list[Stream]]:
    """Yields once every stream is past its prompt."""
    streams = [Stream() for _ in prompts]
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(s.run(client, model, p)) for s, p in zip(streams, prompts, strict=True)]
        while not all(stream.arrivals for stream in streams):
            await asyncio.sleep(0.05)
        for stream in streams:
            stream.arrivals.clear()
        yield streams
        for task in tasks:
            task.cancel()


async def reported_speedup(client: Client, model: str) -> float | None:
    return next(lane.speedup for lane in (await client.status()).lanes if lane.model == model)


async def one_window(client: Client, model: str, prompts: Sequence[Prompt]) -> tuple[float, float]:
    """The speedup that `status` reports, and one client's tokens per second."""
    async with decoding(client, model, prompts) as streams:
        await asyncio.sleep(WINDOW_SECONDS)
        arrivals = [arrival for stream in streams for arrival in stream.arrivals]
        reported = await reported_speedup(client, model)
    if reported is None:
        raise SystemExit(f"The speedup of {model} became unknown.")
    seconds, tokens = map(sum, zip(*arrivals, strict=True))
    return reported, tokens / seconds


async def measure(client: Client, name: str, case: Case, prompts: Sequence[Prompt], rounds: int) -> Result:
    source, twin = itertools.cycle(prompts), f"{name}-at-0"
    batch = list(itertools.islice(source, case.clients))
    async with decoding(client, name, batch), asyncio.timeout(WARM_UP_SECONDS):
        while await reported_speedup(client, name) is None:
            await asyncio.sleep(1)

    pairs = []
    for _ in range(rounds):  # The twin's turn lets the other's window empty.
        batch = list(itertools.islice(source, case.clients))
        _, baseline = await one_window(client, twin, batch)
        reported, speed = await one_window(client, name, batch)
        pairs.append((reported, speed / baseline))

    reports, ratios = zip(*pairs, strict=True)
    measured = statistics.geometric_mean(ratios)
    width = math.exp(student_t(rounds - 1) * statistics.stdev(map(math.log, ratios)) / math.sqrt(rounds))
    reported = statistics.geometric_mean(reports)
    return Result(case, reported, measured, measured / width, measured * width, pairs)


async def run(cases: Sequence[Case], model: str, prompts: Sequence[Prompt], rounds: int) -> list[Result]:
    """Simulated workers only sleep, so their cases can run side by side."""
    named = {f"case-{number}": case for number, case in enumerate(cases)}
    with fleet.cluster() as cluster:
        front = cluster.frontend()
        for name, case in named.items():
            cluster.worker(*case.flags, "--served-model-name", name, "--depth", case.depth, model=model)
            cluster.worker(*case.flags, "--served-model-name", f"{name}-at-0", "--depth", "0", model=model)
        cluster.wait_for_workers(front, 2 * len(cases))
        async with connect(front.url, is_private=True) as client:
            return await asyncio.gather(*(measure(client, *each, prompts, rounds) for each in named.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    real = parser.add_argument_group("on vLLM")
    real.add_argument("--prompts", type=Path, help="JSON Lines with a `prompt` in each")
    real.add_argument("--model", default=fleet.SMALL_MODEL)
    real.add_argument("--speculate", default="ngram")
    real.add_argument("--depth", default="4")
    real.add_argument("--clients", type=int, default=4)
    args = parser.parse_args()
    if args.rounds < 2 or args.clients < 1:
        parser.error("give 2 or more rounds, and 1 or more clients")

    cases, prompts = SIMULATED, read_prompts(PromptFile(BUILT_IN))
    if args.prompts:
        cases = [Case(args.depth, args.clients, (*ENGINE, "--speculate", args.speculate))]
        prompts = read_prompts(PromptFile(args.prompts))
    results = asyncio.run(run(cases, args.model, prompts, args.rounds))
    if args.json:
        print(json.dumps({"simulated": not args.prompts, "cases": list(map(asdict, results))}, indent=2))
        return
    print("depth  clients  reported  measured  95% interval    off by  engine")
    for r in results:
        figures = f"{r.reported:8.3f}  {r.measured:8.3f}  {r.low:5.3f} to {r.high:5.3f}"
        error, engine = r.reported / r.measured - 1, "vLLM" if args.prompts else " ".join(r.case.flags[1:])
        print(f"{r.case.depth:>5}  {r.case.clients:7}  {figures}  {error:+6.1%}  {engine}")


if __name__ == "__main__":
    main()
