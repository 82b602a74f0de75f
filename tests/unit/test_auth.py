import pytest

from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.errors import ApiError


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
