import asyncio

import pytest

from draftlane.frontend.api.dynamo.upstream import MAX_BUFFERED_BYTES, Upstream

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
LARGE = bytes(range(256)) * 40_000
ANSWERS = {
    b"/small": b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok",
    b"/large": CHUNKED + b"%x\r\n%s\r\n0\r\n\r\n" % (len(LARGE), LARGE),
    b"/endless": CHUNKED + b"1\r\na\r\n",
    b"/cut": CHUNKED + b"1\r\na\r\n",
}


@pytest.fixture
async def peer():
    """A client, and an event for each connection that the server took, set when that closes."""
    closed = []

    async def serve(reader, writer):
        closed.append(done := asyncio.Event())
        while request := await reader.read(1000):
            writer.write(ANSWERS[path := request.split()[1]])
            if path == b"/cut":
                break
        writer.close()
        done.set()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        upstream = Upstream(server.sockets[0].getsockname()[1])
        yield upstream, closed
        async with upstream.request("GET", "/endless"):  # Closes the idle connection.
            pass
        await closed[-1].wait()


async def test_a_connection_is_reused_after_a_whole_answer_and_closed_on_leaving_early(peer):
    upstream, closed = peer
    assert [await upstream.get(path) for path in ("/small", "/large", "/small")] == [b"ok", LARGE, b"ok"]
    async with upstream.request("GET", "/endless") as response:
        assert await response.read_some() == b"a"
    assert len(closed) == 1
    await asyncio.wait_for(closed[0].wait(), 30)
    assert await upstream.get("/small") == b"ok"


async def test_a_reader_that_stalls_holds_little(peer):
    async with peer[0].request("GET", "/large") as response:
        await asyncio.sleep(0.2)
        held = await response.read_some()
        assert len(held) < MAX_BUFFERED_BYTES + 2**18 + 1  # asyncio reads up to 256 KiB at once.
        assert held + await response.read() == LARGE


async def test_an_answer_that_is_cut_short_is_an_error(peer):
    async with peer[0].request("GET", "/cut") as response:
        with pytest.raises(ConnectionError):
            await response.read()
