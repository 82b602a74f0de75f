"""A cluster on its own NATS and etcd for benchmarks, built as the tests build theirs, and a light client."""

import io
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp

sys.path.append(str(Path(__file__).parents[2]))

from tests.support.processes import SMALL_MODEL, Cluster, http
from tests.support.traffic import Traffic

__all__ = ["SMALL_MODEL", "Traffic", "cluster", "http"]


@contextmanager
def cluster() -> Iterator[Cluster]:
    with redirect_stdout(io.StringIO()), Cluster() as running:  # Its processes print their logs on leaving.
        yield running


def interleaved(arms: Sequence[str], rounds: int) -> Iterator[str]:
    """ABBA, so that neither arm always goes first."""
    for number in range(rounds):
        yield from reversed(arms) if number % 2 else arms


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout())


@dataclass(frozen=True)
class Reply:
    status: int
    first_seconds: float
    seconds: float
    tokens: int


async def ask(client: aiohttp.ClientSession, url: str, body: dict[str, Any] | bytes, key: str = "") -> Reply:
    """It reads nothing of a chat's answer but the usage, since it shares the cores with the server."""
    began, tail = time.perf_counter(), b""
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    data = body if isinstance(body, bytes) else json.dumps(body)
    async with client.post(f"{url}/v1/chat/completions", data=data, headers=headers) as response:
        first_seconds = 0.0
        async for part in response.content.iter_any():
            first_seconds, tail = first_seconds or time.perf_counter() - began, tail[-2000:] + part
    count = tail.rpartition(b'"completion_tokens":')[2].partition(b",")[0].partition(b"}")[0]
    return Reply(
        response.status, first_seconds, time.perf_counter() - began, int(count) if response.ok else 0
    )


def chat(text: str, tokens: int, stream: bool = True, **fields: Any) -> dict[str, Any]:
    body = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body | {"ignore_eos": True, "temperature": 0, **fields}
