"""Closed-loop load: each of N clients streams an answer, then takes the next prompt."""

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
from draftlane.errors import DraftlaneError, root_cause
from draftlane.speculation.stats import SpecDecodeStats
from draftlane.tuning.prompts import Prompt

T = TypeVar("T")


@dataclass(frozen=True)
class Streamed:
    text: str
    tokens: int
    chunks: int
    first_seconds: float
    """Until the first chunk that held text."""
    seconds: float
    tally: SpecDecodeStats


@dataclass(frozen=True)
class Trial:
    answers: tuple[Streamed, ...]
    """In the order of the prompts."""
    seconds: float
    """From the first request to the last byte."""

    @property
    def tokens(self) -> int:
        return sum(answer.tokens for answer in self.answers)


async def run_trial(
    client: Client, prompts: Sequence[Prompt], concurrency: int, options: Mapping[str, Any]
) -> Trial:
    """`options` are fields of every request. Salts keep a prompt from finding itself in the prefix cache."""
    options = {**options, "stream": True, "stream_options": {"include_usage": True}}
    trial, times_sent = uuid4().hex, Counter[int]()

    async def ask(prompt: Prompt) -> Streamed:
        times_sent[id(prompt)] += 1
        return await _stream(client, prompt, {**options, "cache_salt": f"{trial}-{times_sent[id(prompt)]}"})

    start = time.perf_counter()
    answers = await send_each(prompts, concurrency, ask)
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

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(prompt)) for prompt in prompts]
    except ExceptionGroup as failures:
        raise root_cause(failures) from None
    return [task.result() for task in tasks]


async def _stream(client: Client, prompt: Prompt, options: Mapping[str, Any]) -> Streamed:
    start, first, parts = time.perf_counter(), None, []
    ending: dict[str, Any] = {}
    async with aclosing(client.events(*prompt.request(options))) as events:
        async for event in events:
            if text := "".join(map(_text, event["choices"])):
                first = first or time.perf_counter() - start
                parts.append(text)
            ending |= {name: event[name] for name in ("usage", "speculation") if event.get(name)}
    seconds = time.perf_counter() - start
    tally = (
        SpecDecodeStats.from_summary(ending["speculation"]) if "speculation" in ending else SpecDecodeStats()
    )
    tokens = ending["usage"]["completion_tokens"]
    return Streamed("".join(parts), tokens, len(parts), first or seconds, seconds, tally)


def _text(choice: Mapping[str, Any]) -> str:
    delta = choice.get("delta") or {}
    calls = [json.dumps(call.get("function")) for call in delta.get("tool_calls") or ()]
    return "".join(
        filter(None, (choice.get("text"), delta.get("reasoning_content"), delta.get("content"), *calls))
    )
