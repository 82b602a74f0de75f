"""Closed-loop load: each of N clients streams one chat completion, then takes the next prompt."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp


class LoadError(Exception):
    """A request failed. A run with a failure has no throughput worth reporting."""


@dataclass(frozen=True)
class Answer:
    output_tokens: int
    """As the server's `usage` counts them."""
    first_token_seconds: float
    seconds: float


@dataclass(frozen=True)
class Run:
    answers: tuple[Answer, ...]
    seconds: float
    """From the first request to the last byte, prefill included."""

    @property
    def output_tokens(self) -> int:
        return sum(answer.output_tokens for answer in self.answers)

    @property
    def tokens_per_second(self) -> float:
        return self.output_tokens / self.seconds


def read_prompts(path: Path) -> list[str]:
    """From a file with one JSON object a line, each with a `prompt`."""
    return [json.loads(line)["prompt"] for line in path.read_text().splitlines() if line.strip()]


async def run_load(
    url: str,
    model: str,
    prompts: Sequence[str],
    concurrency: int,
    max_tokens: int,
    options: Mapping[str, Any] | None = None,
) -> Run:
    """Sends every prompt once, greedily. `options` are further fields of the request."""
    common = {"model": model, "max_tokens": max_tokens, "temperature": 0, **(options or {})}
    common |= {"stream": True, "stream_options": {"include_usage": True}}
    waiting = iter(prompts)

    async def client(session: aiohttp.ClientSession) -> list[Answer]:
        return [
            await _ask(session, {**common, "messages": [{"role": "user", "content": prompt}]})
            for prompt in waiting
        ]

    timeout = aiohttp.ClientTimeout(sock_read=600)
    async with aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout
    ) as session:
        start = time.perf_counter()
        answers = await asyncio.gather(*(client(session) for _ in range(concurrency)))
        return Run(tuple(answer for each in answers for answer in each), time.perf_counter() - start)


async def _ask(session: aiohttp.ClientSession, body: Mapping[str, Any]) -> Answer:
    start = time.perf_counter()
    first_token, usage = None, None
    async with session.post("/v1/chat/completions", json=body) as response:
        if response.status != 200:
            raise LoadError(f"HTTP {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[len(b"data: ") :])
            if "error" in chunk:
                raise LoadError(f"the stream ended in an error: {chunk['error']}")
            if first_token is None and any(choice["delta"].get("content") for choice in chunk["choices"]):
                first_token = time.perf_counter() - start
            usage = chunk.get("usage") or usage
    if usage is None:
        raise LoadError("the stream ended without its usage")
    seconds = time.perf_counter() - start
    return Answer(usage["completion_tokens"], seconds if first_token is None else first_token, seconds)
