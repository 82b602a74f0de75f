"""What the tools' HTTP client says when a call fails."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from draftlane.client import HttpError, Unreachable, connect
from draftlane.cluster.settings import free_ports


def answering(body, status=200):
    async def answer(request):
        return web.Response(text=body, status=status, content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    return TestServer(app)


@pytest.mark.parametrize(("is_private", "fix"), [(False, "give --url"), (True, "its log has the cause")])
async def test_a_server_that_is_gone_gets_the_fix_that_fits(is_private, fix):
    async with connect(f"http://127.0.0.1:{free_ports()}", is_private=is_private) as client:
        assert not await client.is_ready()
        with pytest.raises(Unreachable, match=fix) as failure:
            await client.status()
    assert ("--url" in str(failure.value)) != is_private


@pytest.mark.parametrize(("body", "status"), [("<html>", 200), ("[]", 200), ('{"detail": "none"}', 404)])
async def test_another_kind_of_server_is_named_as_such(body, status):
    async with answering(body, status) as server, connect(str(server.make_url(""))) as client:
        for call in (client.status, client.policies):
            with pytest.raises(Unreachable, match="No Draftlane frontend answers"):
                await call()


async def test_a_refusal_keeps_its_status_and_message():
    refusing = answering('{"error": {"message": "Wrong key."}}', 401)
    async with refusing as server, connect(str(server.make_url(""))) as client:
        with pytest.raises(HttpError, match=r"^Wrong key\.$") as failure:
            await client.status()
    assert failure.value.status == 401


async def test_fields_of_a_later_release_are_ignored():
    later = answering('{"ready": true, "lanes": [], "prefill_workers": [], "new": 1}')
    async with later as server, connect(str(server.make_url(""))) as client:
        assert (await client.status()).ready
