"""Closed-loop load on an OpenAI-compatible server: N clients, each streaming one answer after another."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, TypeVar
from uuid import uuid4

from draftlane.client import Client
from draftlane.cluster.tasks import task_group
from draftlane.errors import DraftlaneError
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.prompts import Prompt

T = TypeVar("T")

_TEXT_FIELDS = ("reasoning_content", "content", "thinking", "text", "partial_json")
"""Of a delta, in OpenAI's chat and in Anthropic's messages."""


@dataclass(frozen=True)
class RequestResult:
    text: str
    tokens: int
    """As the server's `usage` counts them."""
    chunks: int
    ttft: float
    """Seconds until the first chunk that held text."""
    seconds: float
    spec_decode: SpecDecodeStats
    """Empty unless the request asked Draftlane for a report."""


@dataclass(frozen=True)
class Trial:
    answers: tuple[RequestResult, ...]
    """In the order of the prompts."""
    seconds: float
    """From the first request to the last byte, prefill included. In a replay, the sum of each request's."""

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


async def run_trial(
    client: Client,
    prompts: Sequence[Prompt],
    concurrency: int,
    options: Mapping[str, Any],
    *,
    salted: bool = False,
) -> Trial:
    """`options` are fields of every request.

    If `salted`, each pass over the prompts has a new `cache_salt`. Then a prompt finds neither itself in the
    prefix cache nor its earlier answer in the n-gram drafter's memory.
    """
    options = {**options, "stream": True, "stream_options": {"include_usage": True}}
    trial_id = uuid4().hex
    times_sent = Counter[int]()

    async def send(prompt: Prompt) -> RequestResult:
        times_sent[id(prompt)] += 1
        salt = {"cache_salt": f"{trial_id}-{times_sent[id(prompt)]}"} if salted else {}
        return await stream(client, *prompt.request({**options, **salt}))

    start = time.perf_counter()
    answers = await send_each(prompts, concurrency, send)
    return Trial(tuple(answers), time.perf_counter() - start)


async def send_each(
    prompts: Sequence[Prompt], concurrency: int, send: Callable[[Prompt], Awaitable[T]]
) -> list[T]:
    """In the order of the prompts. The first failure ends them all, and names its prompt."""
    slots = asyncio.Semaphore(concurrency)

    async def in_turn(prompt: Prompt) -> T:
        async with slots:
            try:
                return await send(prompt)
            except DraftlaneError as error:
                raise DraftlaneError(f"The prompt at {prompt.place} failed: {error}") from None

    async with task_group() as group:
        tasks = [group.create_task(in_turn(prompt)) for prompt in prompts]
    return [task.result() for task in tasks]


async def stream(client: Client, path: str, body: Mapping[str, Any]) -> RequestResult:
    """On any of the four routes. The body must ask for a stream, and for its usage."""
    start = time.perf_counter()
    ttft = tokens = None
    chunks = []
    spec_decode = SpecDecodeStats()
    async with aclosing(client.events(path, body)) as events:
        async for event in events:
            if text := _text(event):
                ttft = ttft or time.perf_counter() - start
                chunks.append(text)
            if usage := event.get("response", event).get("usage"):
                tokens = usage.get("completion_tokens", usage.get("output_tokens"))
            if event.get("speculation"):
                spec_decode = SpecDecodeStats.from_summary(event["speculation"])
    seconds = time.perf_counter() - start
    if tokens is None:
        raise DraftlaneError("The stream ended without its usage.")
    return RequestResult("".join(chunks), tokens, len(chunks), ttft or seconds, seconds, spec_decode)


def _text(event: Mapping[str, Any]) -> str:
    match event:
        case {"choices": choices}:
            return "".join(map(_text, choices))
        case {"delta": dict(delta)}:
            parts = [delta.get(name) for name in _TEXT_FIELDS]
            parts += [json.dumps(call.get("function")) for call in delta.get("tool_calls") or ()]
            return "".join(part for part in parts if part)
        case {"delta": str(text)} | {"text": str(text), "index": _}:
            return text
    return ""
