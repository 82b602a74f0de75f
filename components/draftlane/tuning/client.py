"""Talks to a Draftlane frontend."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from draftlane.errors import DraftlaneError, root_cause, unreachable
from draftlane.tuning.compare import Answer, Token
from draftlane.tuning.prompts import Prompt

TOP_LOGPROBS = 5
"""The most that `/v1/completions` gives."""
POLICY_SECONDS = 30

T = TypeVar("T")


async def ask_each(prompts: Sequence[Prompt], at_once: int, ask: Callable[[Prompt], Awaitable[T]]) -> list[T]:
    """In the order of the prompts. The first failure ends them all, and names its prompt."""
    slots = asyncio.Semaphore(at_once)

    async def in_turn(prompt: Prompt) -> T:
        async with slots:
            try:
                return await ask(prompt)
            except DraftlaneError as error:
                raise DraftlaneError(f"The prompt at {prompt.place} failed: {error}") from None

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(prompt)) for prompt in prompts]
    except ExceptionGroup as failures:
        raise root_cause(failures) from None
    return [task.result() for task in tasks]


@asynccontextmanager
async def connect(url: str, key: str | None = None) -> AsyncIterator["Client"]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"authorization": f"Bearer {key}"} if key else {},
        timeout=aiohttp.ClientTimeout(sock_connect=30),  # Large models answer for minutes.
    ) as session:
        yield Client(session, url)


class Client:
    """A lane is what `draftlane status --json` says of it."""

    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self.url = session, url

    async def is_ready(self) -> bool:
        try:
            await self.call("GET", "/health")
        except DraftlaneError:
            return False
        return True

    async def lanes(self) -> list[Any]:
        return list((await self.call("GET", "/draftlane/status"))["lanes"])

    async def lane(self) -> Any:
        """Of a frontend that has just one."""
        lanes = await self.lanes()
        if not lanes or not lanes[0]["workers"]:
            raise DraftlaneError("The server has lost its worker.")
        return lanes[0]

    async def stored_policy(self, lane: Any) -> Any:
        for policy in (await self.call("GET", "/draftlane/policy"))["lanes"]:
            if _name(policy) == _name(lane):
                return policy
        raise DraftlaneError(f"Lane {lane['lane']} has gone. See `draftlane status`.")

    async def store_depth(self, lane: Any, depth: int | str | None) -> None:
        await self.call("PATCH", "/draftlane/policy", {**_name(lane), "depth": depth})

    async def set_depth(self, lane: Any, depth: int | str) -> None:
        """Returns once every worker has taken it up."""
        await self.store_depth(lane, depth)
        for _ in range(10 * POLICY_SECONDS):
            workers = [each["workers"] for each in await self.lanes() if _name(each) == _name(lane)]
            if workers and {each["policy"]["depth"] for each in workers[0]} == {
                None if depth == "auto" else depth
            }:
                return
            await asyncio.sleep(0.1)
        raise DraftlaneError(f"Lane {lane['lane']} did not take up depth {depth}. See `draftlane status`.")

    async def answer_greedily(self, prompts: Sequence[Prompt], max_tokens: int, at_once: int) -> list[Answer]:
        """In the order of the prompts, with at most `at_once` in flight."""
        options = {
            "model": (await self.lane())["model"],
            "max_tokens": max_tokens,
            "temperature": 0,
            "repetition_penalty": 1,  # A model's default would change the choice, but not the logprobs.
            "return_tokens_as_token_ids": True,
            "speculation": {"report": True},
        }
        return await ask_each(
            prompts, at_once, lambda prompt: (self._complete if prompt.raw else self._chat)(prompt, options)
        )

    async def _chat(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        response = await self.call(
            "POST", *prompt.request({"logprobs": True, "top_logprobs": TOP_LOGPROBS, **options})
        )
        choice = response["choices"][0]
        tokens = [
            _token(at["token"], at["logprob"], {top["token"]: top["logprob"] for top in at["top_logprobs"]})
            for at in (choice.get("logprobs") or {}).get("content") or ()
        ]
        return _answer(choice["message"].get("content") or "", tokens, response)

    async def _complete(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        response = await self.call("POST", *prompt.request({"logprobs": TOP_LOGPROBS, **options}))
        choice = response["choices"][0]
        columns = [(choice.get("logprobs") or {}).get(name, ()) for name in _COMPLETION_COLUMNS]
        return _answer(choice["text"], [_token(*row) for row in zip(*columns, strict=True)], response)

    async def call(self, method: str, path: str, body: object = None) -> Any:
        async with self._request(method, path, body) as response:
            return await response.json()

    async def events(self, path: str, body: object) -> AsyncGenerator[Any, None]:
        async with self._request("POST", path, body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line.removeprefix(b"data: "))):
                        raise DraftlaneError(event["error"]["message"])
                    yield event

    @asynccontextmanager
    async def _request(self, method: str, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self.url + path, json=body) as response:
                if not response.ok:
                    raise DraftlaneError((await response.json())["error"]["message"])
                yield response
        except (aiohttp.ClientError, KeyError, TypeError) as error:
            raise unreachable(self.url, error) from None


def _name(lane: Any) -> dict[str, str]:
    return {"model": lane["model"], "lane": lane["lane"]}


_COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs")


def _token(name: str, logprob: float | None, likeliest: dict[str, float | None]) -> Token:
    return Token(_id(name), _number(logprob), {_id(each): _number(p) for each, p in likeliest.items()})


def _id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _number(logprob: float | None) -> float:
    """JSON has no NaN, which is what a badly broken engine computes."""
    return float("nan") if logprob is None else logprob


def _answer(text: str, tokens: list[Token], response: Any) -> Answer:
    if len(tokens) != (generated := response["usage"]["completion_tokens"]):
        raise DraftlaneError(
            f"{generated} tokens came with {len(tokens)} logprobs. Drop the reasoning and tool parsers."
        )
    report = response["speculation"] or {}
    return Answer(text, tuple(tokens), report.get("drafted", 0), report.get("accepted", 0))
