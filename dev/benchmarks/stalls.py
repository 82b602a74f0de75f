#!/usr/bin/env python
"""How long each large request, accepted or refused, delays another client's stream. On the simulated engine.

`draftlane serve` runs the frontend and the worker on one event loop, so a stall in either shows. On a busy
machine, read the last column: the most CPU time that the server spent between two chunks of that stream.
"""

import argparse
import asyncio
import io
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, redirect_stdout
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import aiohttp
import psutil
from fleet import SMALL_MODEL

from draftlane.client import Client, connect
from draftlane.frontend.http.limits import MAX_ENTRIES, Limits
from tests.support.processes import Frontend, serve

TARGET_MS = 250
STEP_MS = 10
CONTEXT = 131_072
FLAGS = ("--engine", "sim", "--served-model-name", "m", "--speculate", "ngram", "--sim-step-ms", str(STEP_MS))
FLAGS += ("--max-model-len", str(CONTEXT), "--tool-call-parser", "hermes")
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
LEAST = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8},
    COMPLETIONS: {"prompt": "hi", "max_tokens": 8},
    RESPONSES: {"input": "hi", "max_output_tokens": 8},
}
LIMITS = Limits()
HUGE = 15 * 10**6


def text(size: int) -> str:
    """Digits are a token each, so this is the most tokens for its size."""
    return "".join(map(str, range(size)))[:size]


def named(count: int, value: object) -> dict[str, object]:
    return {str(number): value for number in range(count)}


def schema(count: int) -> dict[str, object]:
    properties = named(count, {"type": "string"})
    return {"type": "object", "properties": properties, "required": list(properties)}


def predicted(content: object) -> dict[str, object]:
    return {"prediction": {"type": "content", "content": content}}


def tools(count: int) -> list[object]:
    return [
        {"type": "function", "function": {"name": f"f{n}", "parameters": schema(3)}} for n in range(count)
    ]


CASES: dict[str, tuple[str, Callable[[], dict[str, object]]]] = {
    "nothing large": (CHAT, dict),
    "240,000 unknown fields": (CHAT, lambda: named(240_000, 1)),
    "240,000 unknown fields, nested": (CHAT, lambda: {"speculation": named(240_000, 1)}),
    "a field name of 15 MB": (CHAT, lambda: {"x" * HUGE: 1}),
    "a model name of 15 MB": (CHAT, lambda: {"model": "x" * HUGE}),
    "a string of 7 million escapes": (CHAT, lambda: {"user": '"' * (HUGE // 2)}),
    "a cache_salt of 15 MB": (CHAT, lambda: {"cache_salt": "x" * HUGE}),
    "249,000 arrays in metadata": (CHAT, lambda: {"metadata": {"a": [[]] * 249_000}}),
    "1.9 million numbers in metadata": (CHAT, lambda: {"metadata": {"a": [0.125] * 1_900_000}}),
    "metadata of 15 MB, echoed": (RESPONSES, lambda: {"metadata": {"a": "x" * HUGE}, "stream": True}),
    "5 million arrays": (CHAT, lambda: {"metadata": {"a": [[]] * 5_000_000}}),
    "240,000 empty messages": (CHAT, lambda: {"messages": [{}] * 240_000}),
    "10,000 messages": (CHAT, lambda: {"messages": [{"role": "user", "content": "hi"}] * 10_000}),
    "1,536 tools": (CHAT, lambda: {"tools": tools(1536)}),
    "a prompt that fills the context": (COMPLETIONS, lambda: {"prompt": text(CONTEXT - 100)}),
    "a prompt at its limit": (COMPLETIONS, lambda: {"prompt": text(LIMITS.prompt_bytes(CONTEXT) - 2)}),
    "a prompt of 15 MB": (COMPLETIONS, lambda: {"prompt": "x" * HUGE}),
    "a prompt of 1.9 million ids": (COMPLETIONS, lambda: {"prompt": [1000] * 1_900_000}),
    "128 prompts of 15,000 ids": (COMPLETIONS, lambda: {"prompt": [[1000] * 15_000] * 128}),
    "150,000 logit_bias entries": (CHAT, lambda: {"logit_bias": named(150_000, 1)}),
    "logit_bias at its limit": (CHAT, lambda: {"logit_bias": named(MAX_ENTRIES["logit_bias"], 1)}),
    "logit_bias at its limit, all wrong": (
        CHAT,
        lambda: {"logit_bias": named(MAX_ENTRIES["logit_bias"], "x")},
    ),
    "1.9 million allowed_token_ids": (CHAT, lambda: {"allowed_token_ids": [1000] * 1_900_000}),
    "allowed_token_ids at its limit": (
        CHAT,
        lambda: {"allowed_token_ids": [1000] * MAX_ENTRIES["allowed_token_ids"]},
    ),
    "a prediction at its limit": (CHAT, lambda: predicted(text(LIMITS.max_prediction_bytes))),
    "a prediction at its limit, n=128": (
        CHAT,
        lambda: predicted(text(LIMITS.max_prediction_bytes)) | {"n": 128, "temperature": 1},
    ),
    "a prediction of 49,000 parts": (CHAT, lambda: predicted([{"type": "text", "text": "word "}] * 49_000)),
    "a prediction of 15 MB": (CHAT, lambda: predicted("x" * HUGE)),
    "a schema near its limit": (CHAT, lambda: {"guided_json": schema(LIMITS.max_schema_bytes // 34)}),
    "a schema of 40,000 properties": (CHAT, lambda: {"guided_json": schema(40_000)}),
}


class Arrival(NamedTuple):
    seconds: float
    server_cpu_seconds: float


async def bystander(client: Client, server: psutil.Process, arrivals: list[Arrival]) -> None:
    """Notes when each chunk of an ordinary stream arrives."""
    body = {"model": "m", "prompt": "hi", "max_tokens": CONTEXT - 10, "stream": True, "ignore_eos": True}
    async with aclosing(client.events(COMPLETIONS, body)) as events:
        async for _ in events:
            cpu = server.cpu_times()
            arrivals.append(Arrival(time.perf_counter(), cpu.user + cpu.system))


async def send(session: aiohttp.ClientSession, url: str, body: bytes) -> tuple[int, int]:
    """The answer's status and size."""

    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 2**18):
            yield body[start : start + 2**18]

    async with session.post(url, data=parts()) as response:
        return response.status, sum([len(part) async for part in response.content.iter_any()])


async def settle(arrivals: list[Arrival]) -> None:
    wanted = len(arrivals) + 10
    async with asyncio.timeout(60):
        while len(arrivals) < wanted:
            await asyncio.sleep(0.01)


async def measure(server: Frontend, names: list[str], rounds: int) -> dict[str, dict[str, float]]:
    figures = {}
    arrivals: list[Arrival] = []
    async with connect(server.url) as client, aiohttp.ClientSession() as session:
        stream = asyncio.create_task(bystander(client, psutil.Process(server.popen.pid), arrivals))
        for name in names:
            path, fields = CASES[name]
            body = json.dumps({"model": "m", **LEAST[path], **fields()}, separators=(",", ":")).encode()
            await settle(arrivals)  # Building the body stalled this process.
            delays, cpu = [], []
            for _ in range(rounds):
                del arrivals[:-1]
                status, size = await send(session, server.url + path, body)
                await settle(arrivals)  # A server can stall after it has answered.
                gaps = list(pairwise(arrivals))
                delays.append(1000 * max(b.seconds - a.seconds for a, b in gaps) - STEP_MS)
                cpu.append(1000 * max(b.server_cpu_seconds - a.server_cpu_seconds for a, b in gaps))
            figures[name] = {
                "status": status,
                "answer_bytes": size,
                "delay_ms": median(delays),
                "cpu_ms": median(cpu),
            }
        stream.cancel()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="for its tokenizer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds this")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    names = [name for name in CASES if args.only in name]
    if not names:
        parser.error(f"no case holds {args.only!r}. There are: {'; '.join(CASES)}")
    with redirect_stdout(io.StringIO()), serve(args.model, *FLAGS) as server:  # It prints its log on leaving.
        figures = asyncio.run(measure(server, names, args.rounds))
    longest = max(case["delay_ms"] for case in figures.values())
    if args.json:
        print(json.dumps({"longest_delay_ms": longest, "cases": figures}, indent=2))
        return
    print(f"{'simulated engine':40}{'status':>7}{'answer, bytes':>15}{'delay, ms':>11}{'CPU, ms':>9}")
    for name, case in figures.items():
        print(
            f"{name:40}{case['status']:7}{case['answer_bytes']:15,}{case['delay_ms']:11.0f}{case['cpu_ms']:9.0f}"
        )
    print(f"The longest median delay is {longest:.0f} ms. The target is {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
