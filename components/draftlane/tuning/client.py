"""Talks to a Draftlane frontend that serves one lane."""

import asyncio
from collections.abc import Sequence
from typing import Any

import aiohttp

from draftlane.errors import DraftlaneError
from draftlane.tuning.compare import Answer, Token
from draftlane.tuning.prompts import Prompt

TOP_LOGPROBS = 5
"""The most that `/v1/completions` gives."""


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def is_ready(self) -> bool:
        try:
            async with self._session.get("/health") as response:
                return response.ok
        except aiohttp.ClientError:
            return False

    async def lane(self) -> Any:
        """As `draftlane status --json` describes it."""
        lanes = (await self._call("GET", "/draftlane/status"))["lanes"]
        if not lanes or not lanes[0]["workers"]:
            raise DraftlaneError("The server has lost its worker.")
        return lanes[0]

    async def pin_depth(self, depth: int) -> None:
        """Returns once every worker has taken it up."""
        await self._call("PATCH", "/draftlane/policy", {"depth": depth})
        while any(worker["policy"]["depth"] != depth for worker in (await self.lane())["workers"]):
            await asyncio.sleep(0.1)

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
        slots = asyncio.Semaphore(at_once)

        async def answer(prompt: Prompt) -> Answer:
            async with slots:
                try:
                    return await (self._complete if prompt.raw else self._chat)(prompt, options)
                except DraftlaneError as error:
                    raise DraftlaneError(f"The prompt at {prompt.place} failed: {error}") from None

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(answer(prompt)) for prompt in prompts]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _chat(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        request = {"messages": prompt.messages, "logprobs": True, "top_logprobs": TOP_LOGPROBS, **options}
        response = await self._call("POST", "/v1/chat/completions", request)
        choice = response["choices"][0]
        tokens = [
            _token(at["token"], at["logprob"], {top["token"]: top["logprob"] for top in at["top_logprobs"]})
            for at in (choice.get("logprobs") or {}).get("content") or ()
        ]
        return _answer(choice["message"].get("content") or "", tokens, response)

    async def _complete(self, prompt: Prompt, options: dict[str, Any]) -> Answer:
        request = {"prompt": prompt.messages[-1]["content"], "logprobs": TOP_LOGPROBS, **options}
        response = await self._call("POST", "/v1/completions", request)
        choice = response["choices"][0]
        columns = [(choice.get("logprobs") or {}).get(name, ()) for name in _COMPLETION_COLUMNS]
        return _answer(choice["text"], [_token(*row) for row in zip(*columns, strict=True)], response)

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            async with self._session.request(method, path, json=body) as response:
                content = await response.json()
        except aiohttp.ClientError as error:
            raise DraftlaneError(f"The server stopped answering ({error}).") from None
        if not response.ok:
            raise DraftlaneError(content["error"]["message"])
        return content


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
