import json
import threading
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli.main import read
from draftlane.cli.secrets import split
from draftlane.cluster.settings import Login, Servers
from draftlane.frontend.http.body import parse_object, parse_without_stalling
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limiter import HELD_PER_BODY_BYTE, ConcurrencyLimiter
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.peers import Peers
from draftlane.frontend.teams.team import Team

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
        with pytest.raises(ApiError) as refused:
            parse_object(body, Limits(**{name: limit}))
        assert refused.value.code == name


async def test_a_large_body_is_parsed_off_the_event_loop():
    def thread(body):
        return threading.current_thread()

    assert await parse_without_stalling(thread, b" " * 2**10) is threading.current_thread()
    assert await parse_without_stalling(thread, b" " * 2**20) is not threading.current_thread()


def test_numbers_count_too():
    with pytest.raises(ApiError, match="8 times as many values"):
        parse_object(json.dumps({"a": [1] * 100}).encode(), Limits(max_json_items=10))


def refusal(action):
    with pytest.raises(ApiError) as refused:
        action()
    return refused.value.status, refused.value.code


def test_the_limiter_counts_what_a_body_becomes_and_gives_it_back():
    shed = []
    limiter = ConcurrencyLimiter(
        9, 1000 * HELD_PER_BODY_BYTE, Peers().counter, lambda name, error: shed.append(name)
    )
    for _ in range(2):
        with limiter.acquire(Team()) as first, limiter.acquire(Team()) as second:
            first.charge(1000)
            assert refusal(lambda: second.charge(1)) == (429, "max_held_bytes")
            assert refusal(lambda: first.charge_answer(tokens=1, logprobs=100)) == (413, "max_held_bytes")
        first.charge_answer(tokens=1, logprobs=1000)
    assert limiter.in_flight == 0


def test_only_a_team_that_is_over_its_share_is_refused():
    shed = []
    limiter, batch, chat = (
        ConcurrencyLimiter(40, 1, Peers().counter, lambda name, error: shed.append(name)),
        Team("batch"),
        Team("chat"),
    )
    with ExitStack() as held:
        for team, count in ((batch, 40), (chat, 11)):
            for _ in range(count):
                held.enter_context(limiter.acquire(team))
            assert refusal(limiter.acquire(batch).__enter__) == (429, "max_requests")
        assert refusal(limiter.acquire(chat).__enter__) == (429, "max_requests")  # The reserve is used up.
    assert shed == ["batch"] * 11  # Had the flood had requests that wait, these would have refilled it.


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
