"""What keeps a large request from stalling the others."""

import asyncio
import threading
from functools import partial
from typing import Literal

import pytest
from pydantic import BaseModel, ValidationError

from draftlane.frontend.vllm.pacer import BURST_TOKENS, PromptPacer
from draftlane.frontend.vllm.patches.validators import bound_validator
from draftlane.frontend.vllm.side_loop import RENDERING_AT_ONCE, SideLoop, run_on


def request_model():
    class Part(BaseModel):
        type: Literal["text"]
        default: list[int] = []
        metadata: dict[str, int] = {"type": "list"}

    class Request(BaseModel):
        parts: str | list[Part | int]
        last: Part | None = None

    return Request


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": "image"}] * 1000,
        [{"type": "text", "default": ["x"] * 1000}],
        [{"type": "text", "metadata": dict.fromkeys(map(str, range(1000)), "x")}],
    ],
)
def test_validation_stops_at_the_first_wrong_item(parts):
    def errors(model):
        with pytest.raises(ValidationError) as refusal:
            model(parts=parts)
        return refusal.value.errors()

    model = request_model()
    all_errors = errors(model)
    bound_validator(model)
    assert len(errors(model)) == 3
    assert len(all_errors) > 1000
    assert errors(model)[1]["msg"] == all_errors[1]["msg"]


def test_a_valid_request_is_read_as_before():
    body = {"parts": [{"type": "text", "default": ["1"]}, "2"], "last": {"type": "text"}}
    model = request_model()
    before = model.model_validate(body)
    bound_validator(model)
    assert model.model_validate(body) == before


@pytest.mark.parametrize(("tokens", "at_once"), [(100, 5), (BURST_TOKENS // 2, 2), (9 * BURST_TOKENS, 1)])
def test_only_a_burst_of_a_requests_prompts_is_sent_at_once(tokens, at_once):
    async def main():
        pacer = PromptPacer()
        prompts = [asyncio.create_task(pacer.wait(tokens)) for _ in range(5)]
        await asyncio.sleep(0)
        sent = sum(each.done() for each in prompts)
        await asyncio.gather(*prompts)
        return sent

    assert asyncio.run(main()) == at_once


async def test_the_main_loop_runs_while_the_side_loop_computes():
    main_loop, computing, served = asyncio.get_running_loop(), threading.Event(), threading.Event()

    async def thread():
        return threading.current_thread()

    async def work():
        computing.set()
        assert served.wait(60)
        return await thread(), await run_on(main_loop, thread())

    answer = asyncio.create_task(SideLoop().run(work, "search", asyncio.Future()))
    await asyncio.to_thread(computing.wait, 60)
    served.set()
    side, main = await answer
    assert side is not main is threading.current_thread()


async def test_a_client_that_leaves_ends_its_work_through_both_loops():
    main_loop, began, ended = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    async def tokens():
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    async def work():
        await run_on(main_loop, tokens())

    answer = asyncio.create_task(SideLoop().run(work, "search", asyncio.Future()))
    await began.wait()
    answer.cancel()
    assert await asyncio.wait_for(ended.wait(), 60)


async def test_one_teams_long_prompts_let_anothers_pass():
    side_loop, rendered, gate = SideLoop(), [], threading.Event()

    async def render(team):
        assert gate.wait(60)
        rendered.append(team)

    teams = ["batch"] * 32 + ["chat"]
    answers = asyncio.gather(
        *(side_loop.run(partial(render, team), team, asyncio.Future()) for team in teams)
    )
    await asyncio.sleep(0)
    gate.set()
    await answers
    assert rendered.index("chat") == RENDERING_AT_ONCE
