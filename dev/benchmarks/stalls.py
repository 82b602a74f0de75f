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
from draftlane.frontend.api.layers import ApiLayer
from fleet import SMALL_MODEL

from draftlane.client import Client, connect
from draftlane.frontend.http.limits import MAX_ENTRIES, Limits
from draftlane.frontend.request.checks import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.processes import Frontend, serve

TARGET_MS = 250
STEP_MS = 10
CONTEXT = 131_072
FLAGS = ("--engine", "sim", "--served-model-name", "m", "--speculate", "ngram", "--sim-step-ms", str(STEP_MS))
FLAGS += ("--max-model-len", str(CONTEXT), "--tool-call-parser", "hermes")
TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
LEAST = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 8},
    COMPLETIONS: {"prompt": "hi", "max_tokens": 8},
    RESPONSES: {"input": "hi", "max_output_tokens": 8},
    MESSAGES: {"max_tokens": 8},
    TOKENIZE: {},
    DETOKENIZE: {},
}
LIMITS = Limits()
HUGE = 15 * 10**6
TURN = {"role": "user", "content": "hi"}
PART = {"type": "text", "text": "a"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCORED = {"prompt": [1000] * (LIMITS.max_prompt_logprobs // 2), "echo": True, "logprobs": 1}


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
    "10,000 messages": (CHAT, lambda: {"messages": [TURN] * 10_000}),
    "49,000 messages": (CHAT, lambda: {"messages": [TURN] * 49_000}),
    "49,000 messages, Anthropic's": (MESSAGES, lambda: {"messages": [TURN] * 49_000}),
    "49,000 input items": (RESPONSES, lambda: {"input": [TURN] * 49_000}),
    "80,000 input items, all wrong": (RESPONSES, lambda: {"input": [{"a": 1}] * 80_000}),
    "49,000 parts": (CHAT, lambda: {"messages": [TURN | {"content": [PART] * 49_000}]}),
    "49,000 parts, Anthropic's": (MESSAGES, lambda: {"messages": [TURN | {"content": [PART] * 49_000}]}),
    "900,000 parts, all wrong": (RESPONSES, lambda: {"input": [TURN | {"content": [1] * 900_000}]}),
    "20,000 tool calls": (CHAT, lambda: {"messages": [{"role": "assistant", "tool_calls": [CALL] * 20_000}]}),
    "1,536 tools": (CHAT, lambda: {"tools": tools(1536)}),
    "1,536 tools, one required": (CHAT, lambda: {"tools": tools(1536), "tool_choice": "required"}),
    "20,000 tools": (CHAT, lambda: {"tools": [{"type": "function", "function": {"name": "f"}}] * 20_000}),
    "40,000 tools, all wrong": (RESPONSES, lambda: {"tools": [{"type": "function"}] * 40_000}),
    "240,000 template arguments": (CHAT, lambda: {"chat_template_kwargs": named(240_000, 1)}),
    "240,000 vllm_xargs": (CHAT, lambda: {"vllm_xargs": named(240_000, 1)}),
    "1.9 million includes, all wrong": (RESPONSES, lambda: {"include": [1] * 1_900_000}),
    "a prompt that fills the context": (COMPLETIONS, lambda: {"prompt": text(CONTEXT - 100)}),
    "a prompt that fills the context, n=128": (
        COMPLETIONS,
        lambda: {"prompt": text(CONTEXT - 100), "n": 128, "temperature": 1},
    ),
    "a prompt at its limit": (COMPLETIONS, lambda: {"prompt": text(LIMITS.prompt_bytes(CONTEXT) - 2)}),
    "a prompt of 15 MB": (COMPLETIONS, lambda: {"prompt": "x" * HUGE}),
    "a prompt of 1.9 million ids": (COMPLETIONS, lambda: {"prompt": [1000] * 1_900_000}),
    "128 prompts of 15,000 ids": (COMPLETIONS, lambda: {"prompt": [[1000] * 15_000] * 128}),
    "prompt logprobs at their limit": (COMPLETIONS, lambda: SCORED),
    "prompt logprobs, streamed": (COMPLETIONS, lambda: SCORED | {"stream": True}),
    "an answer with 40,000 logprobs": (
        CHAT,
        lambda: {"n": 16, "max_tokens": 128, "temperature": 1, "logprobs": True, "top_logprobs": 20},
    ),
    "/tokenize at its limit": (
        TOKENIZE,
        lambda: {"prompt": text(LIMITS.prompt_bytes(CONTEXT) - 2), "return_token_strs": True},
    ),
    "/detokenize at its limit": (DETOKENIZE, lambda: {"tokens": [1] * MAX_ENTRIES["tokens"]}),
    "/detokenize of 1.9 million ids": (DETOKENIZE, lambda: {"tokens": [1000] * 1_900_000}),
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


def show(layer: str, figures: dict[str, dict[str, float]]) -> None:
    print(f"{f'{layer} layer, simulated engine':40} status  answer, bytes  delay, ms  CPU, ms")
    for name, case in figures.items():
        print(f"{name:40}" + "{status:7}{answer_bytes:15,}{delay_ms:11.0f}{cpu_ms:9.0f}".format_map(case))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL, help="for its tokenizer")
    parser.add_argument("--api-layer", choices=list(ApiLayer), help="default: each in turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds this")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    names = [name for name in CASES if args.only in name]
    if not names:
        parser.error(f"no case holds {args.only!r}. There are: {'; '.join(CASES)}")
    layers = {}
    for layer in [args.api_layer] if args.api_layer else ApiLayer:
        # The server prints its log on leaving.
        with redirect_stdout(io.StringIO()), serve(args.model, *FLAGS) as server:
            layers[layer] = asyncio.run(measure(server, names, args.rounds))
    longest = max(case["delay_ms"] for figures in layers.values() for case in figures.values())
    if args.json:
        print(json.dumps({"longest_delay_ms": longest, "layers": layers}, indent=2))
        return
    for layer, figures in layers.items():
        show(layer, figures)
    print(f"The longest median delay is {longest:.0f} ms. The target is {TARGET_MS} ms.")


if __name__ == "__main__":
    main()
