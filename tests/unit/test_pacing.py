"""Many streams send fewer messages each, and no first token waits."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest

from draftlane.engines.vllm.driver import pacing
from draftlane.engines.vllm.driver.pacing import LEAST_STREAMS, LONGEST_PAUSE, MESSAGES_PER_SECOND, Pacer

STEP_SECONDS = 0.01


@pytest.fixture
def pauses(monkeypatch):
    taken = []

    def call_later(seconds, wake):
        taken.append(seconds)
        return asyncio.get_running_loop().call_soon(wake)

    loop = SimpleNamespace(call_later=call_later)
    monkeypatch.setattr(
        pacing, "asyncio", SimpleNamespace(Event=asyncio.Event, get_running_loop=lambda: loop)
    )
    return taken


async def results(count):
    for number in range(count):
        await asyncio.sleep(0)
        yield SimpleNamespace(finished=number == count - 1)


async def begin(pacer, stack, streams):
    for number in range(streams):
        await anext(await stack.enter_async_context(aclosing(pacer.pace(number, results(2)))))


@pytest.mark.parametrize(
    ("streams", "seconds"),
    [(1, None), (LEAST_STREAMS - 1, None), (60, 60 / MESSAGES_PER_SECOND), (1000, LONGEST_PAUSE)],
)
async def test_a_stream_pauses_between_its_outputs_for_as_long_as_the_load_asks(pauses, streams, seconds):
    pacer = Pacer(lambda: round(sum(pauses) / STEP_SECONDS))
    async with AsyncExitStack() as stack:
        await begin(pacer, stack, streams - 1)
        assert not pauses

        steps = [steps async for _, steps in pacer.pace("last", results(3))]

    assert pauses == ([seconds] * 2 if seconds else [])
    assert steps == [1, *[round(seconds / STEP_SECONDS) if seconds else 1] * 2]


async def test_the_last_output_does_not_wait_for_the_pause(monkeypatch):
    monkeypatch.setattr(pacing, "pause_seconds", lambda streams: 10**6)
    pacer = Pacer(lambda: 0)
    async with aclosing(pacer.pace("only", results(2))) as paced:
        await anext(paced)
        asyncio.get_running_loop().call_soon(pacer.on_finished, "only")
        last, _ = await asyncio.wait_for(anext(paced), 60)
    assert last.finished


async def test_streams_that_were_left_no_longer_count(pauses):
    pacer = Pacer(lambda: 0)
    async with AsyncExitStack() as stack:
        await begin(pacer, stack, 100)

    assert len([each async for each in pacer.pace("last", results(3))]) == 3
    assert not pauses
