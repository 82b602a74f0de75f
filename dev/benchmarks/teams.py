"""What one team's flood does to another team, and to the fleet's throughput. The workers are simulated.

`queue` floods a lane with ten times its slots. `prompts` sends large requests beside a small one.
"""

import argparse
import asyncio
import json
import random
import resource
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import fleet
import psutil

from draftlane.cli.table import table
from tests.support.processes import Process, free_port, wait_for

WORKERS, SLOTS, TOKENS = 2, 8, 50
SIMULATED = ("--speculate", "off", "--sim-step-ms", "10", "--max-model-len", "131072")
WITHOUT_THE_QUEUE = (
    "from draftlane.cli.main import main; from draftlane.frontend.teams.room import Room; "
    "Room.is_open = True; main()"
)
"""A frontend that hands every request to a worker at once."""


@asynccontextmanager
async def repeating(count: int, work: Callable[[int], Awaitable[object]]) -> AsyncIterator[None]:
    async def repeat(number: int) -> None:
        while True:
            await work(number)

    tasks = [asyncio.create_task(repeat(number)) for number in range(count)]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def light_team(client: aiohttp.ClientSession, url: str, seconds: float) -> list[fleet.Reply]:
    """Two users, who pause between their requests."""
    replies = []

    async def ask(_: int) -> None:
        await asyncio.sleep(random.uniform(0, 0.2))
        replies.append(await fleet.ask(client, url, fleet.chat("hi", 5), "chat"))

    async with repeating(2, ask):
        await asyncio.sleep(seconds)
    assert all(reply.status == 200 for reply in replies), "the light team was refused"
    return replies


async def flood(urls: Sequence[str], seconds: float, beside: bool) -> tuple[float, list[fleet.Reply]]:
    """Its tokens a second once it is steady, and the replies to a light team `beside` it."""
    tokens, light = 0, []

    async def ask(number: int) -> None:
        nonlocal tokens
        body = fleet.chat(f"Job {random.random()}", random.randint(TOKENS // 2, 3 * TOKENS // 2))
        reply = await fleet.ask(client, urls[number % len(urls)], body, "batch")
        tokens += reply.tokens

    async with fleet.session() as client, repeating(10 * WORKERS * SLOTS, ask):
        await asyncio.sleep(2)
        tokens, began = 0, time.perf_counter()
        if beside:
            light = await light_team(client, urls[0], seconds)
        else:
            await asyncio.sleep(seconds)
        return tokens / (time.perf_counter() - began), light


async def unloaded(url: str) -> tuple[list[fleet.Reply], float]:
    """The light team's replies, and the time of one of the flood's answers."""
    async with fleet.session() as client:
        replies = await light_team(client, url, 5)
        return replies, (await fleet.ask(client, url, fleet.chat("Job", TOKENS), "batch")).seconds


def slowest_ms(replies: Sequence[fleet.Reply]) -> str:
    return f"{1000 * quantiles([each.first_seconds for each in replies], n=100, method='inclusive')[-1]:.0f}"


def queue(keys: Path, rounds: int, is_split: bool) -> list[list[str]]:
    with fleet.cluster() as cluster:
        first, second = (cluster.frontend("--api-keys-file", keys) for _ in range(2))
        port = free_port()
        command = (
            sys.executable,
            "-c",
            WITHOUT_THE_QUEUE,
            "frontend",
            "--port",
            port,
            "--api-keys-file",
            keys,
        )
        unqueued = cluster.enter_context(Process(*command, env=cluster.env))
        cluster.front = cluster.frontend()
        role = ("--role", "decode") if is_split else ()
        cluster.simulated("m", WORKERS, *SIMULATED, "--max-num-seqs", SLOTS, *role)
        if is_split:
            cluster.prefill("m", *SIMULATED)
        wait_for(
            lambda: first.is_ready() and second.is_ready() and "is ready" in unqueued.log, "the frontends"
        )
        arms = {"no queue": [f"http://127.0.0.1:{port}"], "one frontend": [first.url]}
        arms["two frontends"] = [first.url, second.url]
        speeds: dict[str, list[float]] = {arm: [] for arm in arms}
        for arm in fleet.interleaved(list(arms), rounds):
            speeds[arm].append(asyncio.run(flood(arms[arm], 6, beside=False))[0])
        alone, answer_seconds = asyncio.run(unloaded(first.url))
        return [
            [
                f"{'split' if is_split else 'aggregated'}, {arm}",
                fleet.ratio(speeds[arm], speeds["no queue"]),
                slowest_ms(alone),
                slowest_ms(asyncio.run(flood(urls, 20, beside=True))[1]),
                f"{1000 * answer_seconds:.0f}",
            ]
            for arm, urls in arms.items()
        ]


def large_requests() -> dict[str, tuple[int, dict[str, Any]]]:
    """How many of each are sent at once."""
    call = {"id": "1", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "def main():\n    return 1\n" * 8}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, result] * 500
    logprobs = {"logprobs": True, "top_logprobs": 20, "n": 128, "temperature": 1}
    return {
        "32 prompts of 100,000 tokens": (32, fleet.chat("word " * 100_000, 1)),
        "a turn with 500 tool results": (1, fleet.chat("", 1, messages=turns)),
        "the most logprobs allowed": (1, fleet.chat("hi", 97, stream=False, **logprobs)),
        "128 choices of 4,096 tokens": (1, fleet.chat("hi", 4096, stream=False, **logprobs)),
        "6,000 requests": (6000, fleet.chat("hi", 1)),
    }


async def send_at_once(url: str, count: int, body: dict[str, Any]) -> list[fleet.Reply]:
    data = json.dumps(body).encode()
    async with fleet.session() as client:
        return await asyncio.gather(*(fleet.ask(client, url, data, "batch") for _ in range(count)))


def run_at_once(*arguments: Any) -> list[fleet.Reply]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return asyncio.run(send_at_once(*arguments))


def beside_large(url: str, count: int, body: dict[str, Any], process: psutil.Process) -> list[str]:
    """The large requests come from another process, so that they do not hold up this one's clock."""
    hi = ("POST", f"{url}/v1/chat/completions", fleet.chat("hi", 1, model="other"), {"x-api-key": "chat"})
    probes = [hi, ("GET", f"{url}/live"), ("GET", f"{url}/metrics", None, {"x-api-key": "root"})]
    worst, sizes = [0.0] * len(probes), [process.memory_info().rss]
    with ProcessPoolExecutor(1) as sender:
        large = sender.submit(run_at_once, url, count, body)
        while not large.done():
            for place, probe in enumerate(probes):
                began = time.perf_counter()
                assert fleet.http(*probe)[0] == 200, f"{probe[1]} failed"
                worst[place] = max(worst[place], time.perf_counter() - began)
            sizes.append(process.memory_info().rss)
            time.sleep(0.03)
    replies = large.result()
    statuses = ", ".join(f"{n} x {status}" for status, n in Counter(each.status for each in replies).items())
    seconds = (median(reply.seconds for reply in replies), *worst)
    return [statuses, *(f"{1000 * each:.0f}" for each in seconds), f"{(max(sizes) - sizes[0]) / 1e6:.0f}"]


def prompts(keys: Path) -> list[list[str]]:
    with fleet.cluster() as cluster:
        front = cluster.front = cluster.frontend("--api-keys-file", keys, "--api-key", "root")
        for model in ("m", "other"):
            cluster.worker("--engine", "sim", "--served-model-name", model, *SIMULATED, "--sim-token-ms", "0")
        wait_for(lambda: front.log.count("is ready") == 2, "the lanes", seconds=120)
        process = psutil.Process(front.popen.pid)
        return [
            [name, *beside_large(front.url, count, body, process)]
            for name, (count, body) in large_requests().items()
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("queue", "prompts"))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        keys = Path(folder, "keys.yaml")
        keys.write_text("batch: batch\nchat: chat\n")
        if args.part == "queue":
            head = ["", "throughput", "p99 to the first token alone, ms", "in the flood", "one answer"]
            print(table([head, *queue(keys, args.rounds, False), *queue(keys, args.rounds, True)]))
        else:
            head = [
                "",
                "answers",
                "their median, ms",
                "worst for another team",
                "/live",
                "/metrics",
                "MB more",
            ]
            print(table([head, *prompts(keys)]))


if __name__ == "__main__":
    main()
