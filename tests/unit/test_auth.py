import pytest

from draftlane.cli.main import read
from draftlane.cli.secrets import split
from draftlane.errors import UsageError
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.teams.team import Team

SEARCH = Team("search")


def without_secrets(argv):
    _, line = read(argv)
    return split(argv[0], line)


def status(check, headers):
    try:
        check(headers)
    except ApiError as refusal:
        return refusal.status
    return 200


@pytest.mark.parametrize(
    ("headers", "client", "admin"),
    [
        ({}, 401, 403),
        ({b"authorization": b"Bearer "}, 401, 403),
        ({b"authorization": b"Basic user"}, 401, 403),
        ({b"authorization": b"Bearer user"}, 200, 403),
        ({b"x-api-key": b"user"}, 200, 403),
        ({b"authorization": b"bearer root"}, 200, 200),
    ],
)
def test_keys(headers, client, admin):
    access = Access(exposed=True, api_key="user", admin_key="root")
    assert (status(access.check_client, headers), status(access.check_admin, headers)) == (client, admin)


def test_without_an_admin_key_policy_changes_only_on_loopback():
    assert status(Access(exposed=False).check_admin, {}) == 200
    assert status(Access(exposed=True, api_key="user").check_admin, {b"x-api-key": b"user"}) == 403


def bearer(key):
    return {b"authorization": b"Bearer " + key.encode()}


@pytest.mark.parametrize(
    ("key", "client", "metrics"),
    [
        ("", 401, 401),
        ("one", 200, 200),
        ("two", 200, 200),
        ("root", 200, 200),
        ("a", 200, 403),
        ("m", 403, 200),
    ],
)
def test_the_metrics_key_runs_nothing_and_shuts_named_keys_out_of_the_metrics(key, client, metrics):
    access = Access(True, "one\ntwo", "root", metrics_key="m", named_keys={"a": SEARCH})
    assert status(access.check_client, bearer(key)) == client
    assert status(access.check_metrics, bearer(key)) == metrics


def test_named_keys_alone_close_the_server():
    access = Access(exposed=True, named_keys={"a": SEARCH})
    for headers in (bearer("a"), {b"x-api-key": b"a"}):
        assert access.check_client(headers).team is SEARCH
    assert status(access.check_metrics, bearer("a")) == 200
    for headers in ({}, bearer("search"), bearer(""), {b"x-api-key": b""}):
        assert status(access.check_client, headers) == status(access.check_metrics, headers) == 401


def test_a_metrics_key_alone_closes_only_the_metrics():
    access = Access(exposed=False, metrics_key="m")
    assert (status(access.check_client, {}), status(access.check_metrics, {})) == (200, 401)


@pytest.mark.parametrize("other", [{"api_key": "a\nm"}, {"admin_key": "m"}, {"named_keys": {"m": SEARCH}}])
def test_the_metrics_key_must_be_no_other(other):
    with pytest.raises(UsageError, match="--metrics-key"):
        Access(exposed=False, metrics_key="m", **other)


@pytest.mark.parametrize(
    ("line", "kept", "keys"),
    [
        ("serve M --api-key a b -tp 2", "serve M -tp 2", "a\nb"),
        ("serve --api-key a org/m", "serve org/m", "a"),
        ("serve --api-key a b org/m --depth 2", "serve org/m --depth 2", "a\nb"),
        ("serve --model M --api-key a b", "serve M", "a\nb"),
        ("frontend --api-key a b", "frontend", "a\nb"),
    ],
)
def test_several_keys_all_leave_the_arguments(line, kept, keys):
    assert without_secrets(line.split()) == (kept.split(), {"DRAFTLANE_API_KEY": keys})


@pytest.mark.parametrize("command", ["status", "policy", "plan", "selftest", "tune"])
def test_a_clients_key_leaves_the_arguments(command):
    assert without_secrets([command, "--api-key", "a"]) == ([command], {"DRAFTLANE_ADMIN_KEY": "a"})
