"""Greedy answers, with the logprobs by which `verify` tells rounding from corruption."""

from collections.abc import Sequence
from typing import Any

from draftlane.client import Client
from draftlane.errors import DraftlaneError
from draftlane.tuning.compare import Answer, Token
from draftlane.tuning.lanes import LaneHandle, request_fields
from draftlane.tuning.load import send_each
from draftlane.tuning.prompts import Prompt

TOP_LOGPROBS = 5
"""The most that `/v1/completions` gives."""


async def answer_greedily(
    lane: LaneHandle, prompts: Sequence[Prompt], max_tokens: int, concurrency: int, **fields: Any
) -> list[Answer]:
    """In the order of the prompts. `fields` go in every request."""
    options = {
        **request_fields(lane.status, max_tokens),
        "repetition_penalty": 1,  # A model's default would change the choice, but not the logprobs.
        "return_tokens_as_token_ids": True,
        **fields,
    }

    async def send(prompt: Prompt) -> Answer:
        ask = _complete if prompt.raw else _chat
        return await ask(lane.client, prompt, options)

    return await send_each(prompts, concurrency, send)


async def _chat(client: Client, prompt: Prompt, options: dict[str, Any]) -> Answer:
    path, body = prompt.request({"logprobs": True, "top_logprobs": TOP_LOGPROBS, **options})
    response = await client.call("POST", path, body)
    choice = response["choices"][0]
    logprobs = choice.get("logprobs") or {}
    tokens = [
        _token(at["token"], at["logprob"], {top["token"]: top["logprob"] for top in at["top_logprobs"]})
        for at in logprobs.get("content") or ()
    ]
    return _answer(choice["message"].get("content") or "", tokens, response)


async def _complete(client: Client, prompt: Prompt, options: dict[str, Any]) -> Answer:
    path, body = prompt.request({"logprobs": TOP_LOGPROBS, **options})
    response = await client.call("POST", path, body)
    choice = response["choices"][0]
    logprobs = choice.get("logprobs") or {}
    columns = [logprobs.get(name, ()) for name in ("tokens", "token_logprobs", "top_logprobs")]
    return _answer(choice["text"], [_token(*row) for row in zip(*columns, strict=True)], response)


def _token(name: str, logprob: float | None, likeliest: dict[str, float | None]) -> Token:
    return Token(_id(name), _number(logprob), {_id(each): _number(p) for each, p in likeliest.items()})


def _id(name: str) -> int:
    return int(name.removeprefix("token_id:"))


def _number(logprob: float | None) -> float:
    """JSON has no NaN, which is what a badly broken engine computes."""
    return float("nan") if logprob is None else logprob


def _answer(text: str, tokens: list[Token], response: Any) -> Answer:
    generated = response["usage"]["completion_tokens"]
    if len(tokens) != generated:
        raise DraftlaneError(
            f"{generated} tokens came with {len(tokens)} logprobs. Drop the reasoning and tool parsers."
        )
    report = response["speculation"] or {}
    prompt_details = response["usage"].get("prompt_tokens_details") or {}
    return Answer(
        text,
        tuple(tokens),
        drafted=report.get("drafted", 0),
        accepted=report.get("accepted", 0),
        prompt_tokens=response["usage"]["prompt_tokens"],
        cached_tokens=prompt_details.get("cached_tokens") or 0,
        transferred_tokens=report.get("transferred_prompt_tokens") or 0,
    )
