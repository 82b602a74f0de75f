import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli.main import read
from draftlane.cli.secrets import split
from draftlane.cluster.settings import Login, Servers
from draftlane.frontend.http.body import parse_object, parse_without_stalling
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limiter import ConcurrencyLimiter
from draftlane.frontend.http.limits import BODIES_HELD, Limits
from draftlane.frontend.peers import Peers

TEXT = st.text('[]{}"\\,a', max_size=6)
VALUES = st.recursive(
    TEXT | st.integers(), lambda inner: st.lists(inner, max_size=7) | st.dictionaries(TEXT, inner)
)


def measure(value):
    """Depth, and the count of strings, arrays and objects."""
    if not isinstance(value, list | dict):
        return 0, int(isinstance(value, str))
    parts = [measure(part) for part in ([*value, *value.values()] if isinstance(value, dict) else value)]
    return 1 + max((depth for depth, _ in parts), default=0), 1 + sum(items for _, items in parts)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_structure_is_measured_exactly_whatever_the_strings_hold(value):
    body, (depth, items) = json.dumps({"a": value}).encode(), measure({"a": value})
    assert parse_object(body, Limits(max_json_depth=depth, max_json_items=items)) == {"a": value}
    for name, limit in (("max_json_depth", depth - 1), ("max_json_items", items - 1)):
        with pytest.raises(ApiError) as refusal:
            parse_object(body, Limits(**{name: limit}))
        assert refusal.value.code == name


async def test_a_large_body_is_parsed_off_the_event_loop():
    def thread(body):
        return threading.current_thread()

    assert await parse_without_stalling(thread, b" " * 2**10) is threading.current_thread()
    assert await parse_without_stalling(thread, b" " * 2**20) is not threading.current_thread()


def test_numbers_count_too():
    with pytest.raises(ApiError, match="8 times as many values"):
        parse_object(json.dumps({"a": [1] * 100}).encode(), Limits(max_json_items=10))


def test_the_limiter_gives_back_what_a_request_held():
    limits = Limits()
    limiter = ConcurrencyLimiter(limits, Peers().counter)
    for _ in range(2):
        with limiter.acquire() as first, limiter.acquire() as second:
            first.charge(BODIES_HELD * limits.max_body_bytes)
            with pytest.raises(ApiError) as refusal:
                second.charge(1)
    assert (refusal.value.status, limiter.in_flight) == (429, 0)


def test_secrets_leave_the_arguments():
    argv = ["serve", "m", "--api-key", "a", "--admin-key=b=c", "--hf-token", "--depth", "2"]
    assert split("serve", read(argv)[1]) == (
        ["serve", "m", "--hf-token", "--depth", "2"],
        {"DRAFTLANE_API_KEY": "a", "DRAFTLANE_ADMIN_KEY": "b=c"},
    )


def test_credentials_leave_the_addresses(monkeypatch):
    monkeypatch.setenv("NATS_SERVER", "nats://open-sesame@a:1,nats://open-sesame@b:2")
    monkeypatch.setenv("ETCD_ENDPOINTS", "me:open%40sesame@c:3")
    servers = Servers.from_environment()
    assert (servers.nats, servers.etcd) == (("nats://a:1", "nats://b:2"), ("c:3",))
    assert (servers.nats_login, servers.etcd_login) == (
        Login(token="open-sesame"),
        Login("me", "open@sesame"),
    )
    assert "sesame" not in repr(servers)
