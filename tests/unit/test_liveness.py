import asyncio
import itertools

import pytest

from draftlane.engines.vllm.driver.stall import BUSY_FACTOR, StallWatch
from draftlane.worker.keep_alive import KEEP_ALIVE, with_keep_alive


@pytest.mark.parametrize(
    ("has_requests", "steps", "work", "stalls_at"),
    [
        (False, itertools.repeat(0), itertools.repeat(0), None),
        (True, itertools.count(), itertools.repeat(0), None),
        (True, itertools.repeat(0), itertools.repeat(0), 12),
        (True, itertools.repeat(0), itertools.count(), 10 * BUSY_FACTOR + 1),
    ],
    ids=["idle", "stepping", "frozen", "busy without a step"],
)
def test_when_an_engine_counts_as_stalled(has_requests, steps, work, stalls_at):
    watch = StallWatch(10)
    stalled = (now for now in range(1000) if watch.has_stalled(now, has_requests, next(steps), work.__next__))
    assert next(stalled, None) == stalls_at


async def test_silence_is_filled_and_errors_pass():
    resume = asyncio.Event()

    async def source():
        yield {"n": 1}
        await resume.wait()
        yield {"n": 2}
        raise KeyError

    received = []
    with pytest.raises(KeyError):
        async for message in with_keep_alive(source(), seconds=0.001):
            received.append(message)
            if received.count(KEEP_ALIVE) == 3:
                resume.set()
    assert [message for message in received if message is not KEEP_ALIVE] == [{"n": 1}, {"n": 2}]


async def test_a_reader_that_leaves_closes_the_source_and_one_that_waits_holds_it_back():
    made, closed = itertools.count(), asyncio.Event()

    async def source():
        try:
            while True:
                yield {"n": next(made)}
        finally:
            closed.set()

    stream = with_keep_alive(source())
    await anext(stream)
    await asyncio.sleep(0.01)
    await stream.aclose()
    await asyncio.wait_for(closed.wait(), 30)
    assert next(made) <= 3
