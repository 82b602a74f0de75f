from itertools import product

import pytest

from draftlane.cluster.messages import Lane
from draftlane.frontend.admin.totals import seen_by
from draftlane.frontend.http.auth import Access
from draftlane.frontend.teams.team import Sharing, Team, Tenant
from draftlane.planning.adapters import Adapter

SEARCH = Team("search")
ACCESS = Access(True, "one\ntwo", named_keys={"s": SEARCH, "rotated": SEARCH, "a": Team("ads")})


def tenant(key=None, salt=None, user=None):
    access = ACCESS if key else Access(True)
    return Tenant(access.check_client({b"x-api-key": key.encode()} if key else {}), salt, user)


@pytest.mark.parametrize(("sharing", "memories"), [("user", 16), ("key", 8), ("all", 2)])
def test_who_shares_a_memory(sharing, memories):
    tenants = [
        tenant(*each) for each in product(("one", "two", "s", "rotated", "a"), (None, "x"), (None, "x"))
    ]
    assert len({each.memory(Sharing(sharing), is_exposed=True) for each in tenants} - {None}) == memories


def test_strangers_share_no_memory_beyond_loopback():
    assert tenant().memory(Sharing.USER, is_exposed=True) is None
    assert tenant(user="ann").memory(Sharing.KEY, is_exposed=True) is None
    assert tenant(user="ann").memory(Sharing.USER, is_exposed=True)
    assert tenant().memory(Sharing.USER, is_exposed=False)
    assert tenant().memory(Sharing.ALL, is_exposed=True)


def test_the_prefix_cache_goes_by_name_and_salt_alone():
    assert tenant("one", user="ann").cache_salt is tenant("two").cache_salt is None
    assert tenant("s", user="ann").cache_salt == tenant("rotated").cache_salt != tenant("a").cache_salt
    assert tenant("s").cache_salt != tenant("one", salt="search").cache_salt


@pytest.mark.parametrize(("asked", "granted"), [(None, 5), (9, 9), (0, 5), (-1, 5)])
def test_a_request_may_only_go_later_than_its_key(asked, granted):
    assert Team("batch", priority=5).priority_of(asked) == granted


def test_a_request_may_go_first_only_where_there_are_no_teams():
    assert (tenant().caller.team.priority_of(-3), tenant("one").caller.team.priority_of(-3)) == (-3, 0)


def test_a_models_aliases_come_with_it_and_its_adapters_do_not():
    lane = Lane(
        model="m", name="plain-1", context_length=1, aliases=("gpt",), adapters=(Adapter("sql", "/"),)
    )
    team = Team("a", models=["m"], lanes=["plain"])
    assert [team.may_ask_for(name, lane) for name in lane.model_names] == [True, True, False]
    assert team.may_use(lane) and not Team("a", lanes=["bulk"]).may_use(lane)


def test_a_named_key_sees_no_series_of_another_name():
    own, other = b'a{field="x",key_name="R\\"D"} 1\n', b'a{field="key_name=\\"R\\\\\\"D\\"",key_name="b"} 1\n'
    shared = b"# TYPE a counter\nb 1\n"
    assert (
        seen_by('R"D', shared + own + other + b'a{key_name=""} 1\na_worker_last_b{c="d"} 1\n') == shared + own
    )
    assert seen_by("", own + other) == own + other
