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

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=sleep))
    return taken


async def results(count):
    for number in range(count):
        await asyncio.sleep(0)
        yield SimpleNamespace(finished=number == count - 1)


async def begin(pacer, stack, streams):
    for _ in range(streams):
        await anext(await stack.enter_async_context(aclosing(pacer.pace(results(2)))))


@pytest.mark.parametrize(
    ("streams", "seconds"),
    [(1, None), (LEAST_STREAMS - 1, None), (60, 60 / MESSAGES_PER_SECOND), (1000, LONGEST_PAUSE)],
)
async def test_a_stream_pauses_between_its_outputs_for_as_long_as_the_load_asks(pauses, streams, seconds):
    pacer = Pacer(lambda: round(sum(pauses) / STEP_SECONDS))
    async with AsyncExitStack() as stack:
        await begin(pacer, stack, streams - 1)
        assert not pauses

        steps = [steps async for _, steps in pacer.pace(results(3))]

    assert pauses == ([seconds] * 2 if seconds else [])
    assert steps == [1, *[round(seconds / STEP_SECONDS) if seconds else 1] * 2]


async def test_streams_that_were_left_no_longer_count(pauses):
    pacer = Pacer(lambda: 0)
    async with AsyncExitStack() as stack:
        await begin(pacer, stack, 100)

    assert len([each async for each in pacer.pace(results(3))]) == 3
    assert not pauses
