"""Policy, leases and TLS on a real etcd."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import pytest

from draftlane.cluster.dynamo import lease
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.leases import Leases
from draftlane.cluster.messages import Lane
from draftlane.cluster.policy import EtcdPolicyStore
from draftlane.cluster.secret import OVERLAP_SECONDS, ClusterSecret, fetch_secret, follow_secret
from draftlane.cluster.settings import Login, Servers
from draftlane.cluster.tasks import background
from draftlane.errors import UsageError
from tests.support.api import COMPLETIONS, post
from tests.support.certificates import certificate
from tests.support.processes import Cluster, draftlane, http, wait_for


@pytest.fixture(scope="module")
def etcd():
    with Cluster() as cluster:
        yield Etcd((cluster.env["ETCD_ENDPOINTS"],), Login())


async def until(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


async def test_concurrent_changes_of_policy_are_all_kept(etcd):
    lane = Lane(model="m", name="ngram", context_length=100)

    def deepen(policy):
        return policy.model_copy(update={"depth": (policy.depth or 0) + 1})

    await asyncio.gather(*(EtcdPolicyStore(etcd).update(lane, deepen) for _ in range(16)))
    assert (await EtcdPolicyStore(etcd).get(lane)).depth == 16


async def test_a_worker_that_cannot_undo_an_eviction_loses_its_lease(etcd):
    """That is how one of an earlier release learns that it must register again."""
    async with etcd.client() as client:
        granted = await client.lease(60)
        await client.put(b"v1/instances/old", b"{}", granted.id)
    assert await Leases(etcd).evict(granted.id)
    assert not await Leases(etcd).is_alive(granted.id)


async def test_an_eviction_hides_a_workers_keys_until_it_puts_them_back(etcd):
    leases = Leases(etcd)
    async with etcd.client() as client:
        granted = await client.lease(60)
        await client.put(b"v1/instances/new", '{"name": "é"}'.encode(), granted.id)
        async with background(leases.undo_evictions(granted.id)):
            await until(lambda: client.get(b"draftlane/evicted/%x" % granted.id))
        assert [await leases.evict(granted.id) for _ in range(2)] == [True, False]
        assert await client.get(b"v1/instances/new") is None
        async with background(leases.undo_evictions(granted.id)):
            await until(lambda: client.get(b"v1/instances/new"))
        restored = await client.get(b"v1/instances/new")
        assert (restored.value.decode(), restored.lease) == ('{"name": "é"}', granted.id)


async def test_components_agree_on_one_secret_whatever_becomes_of_its_key(etcd):
    first, *others = await asyncio.gather(*(fetch_secret(etcd) for _ in range(8)))
    original = first.value
    assert {each.value for each in others} == {original}

    async def has_adopted_another():
        return first.value != original

    async with background(follow_secret(etcd, first)), etcd.client() as client:
        await client.delete(b"draftlane/secret")
        await until(lambda: client.get(b"draftlane/secret"))
        assert (await fetch_secret(etcd)).value == original
        await client.put(b"draftlane/secret", "typed by an operator, é".encode())
        await until(has_adopted_another)
        assert (await fetch_secret(etcd)).value == first.value


def test_a_replaced_secret_counts_for_a_while():
    ours, former, next_one = ClusterSecret("a"), ClusterSecret("a"), ClusterSecret("b")
    ours.adopt("b", now=0)
    offers = [next_one.metadata(), former.metadata(), ClusterSecret("é").metadata(), {}]
    assert [ours.is_in(each, now=1) for each in offers] == [True, True, False, False]
    assert [ours.is_in(each, now=OVERLAP_SECONDS) for each in offers] == [True, False, False, False]


class FailingSessions:
    """Sessions on real leases, whose writes all raise `error`. The second one fails to register."""

    def __init__(self, leases, error):
        self._leases, self._error = iter(leases), error
        self.writes, self.events = 0, []

    @contextmanager
    def open(self):
        self.lease = next(self._leases)
        yield self

    async def write_own_key(self):
        self.writes += 1
        if "+3" not in self.events:
            raise self._error

    @asynccontextmanager
    async def register(self, session):
        number = 1 + sum(not event.startswith("-") for event in self.events)
        if number == 2:
            self.events.append("failed")
            raise OSError
        self.events.append(f"+{number}")
        yield
        self.events.append(f"-{number}")


@pytest.mark.parametrize(
    ("error", "events"),
    [(TimeoutError(), ["+1"]), (Exception("Unable to re-register"), ["+1", "failed", "+3", "-1"])],
)
async def test_a_session_ends_only_when_refused_and_after_the_next_has_begun(
    etcd, monkeypatch, error, events
):
    for name in ("RETRY_SECONDS", "CHECK_SECONDS", "OVERLAP_SECONDS"):
        monkeypatch.setattr(lease, name, 0.01)
    async with etcd.client() as client:
        sessions = FailingSessions([(await client.lease(60)).id for _ in range(3)], error)

    async def has_settled():
        return sessions.writes > 20

    async with lease.LeaseKeeper(Leases(etcd), sessions.open).keep_registered(sessions.register):
        await until(has_settled)
        assert sessions.events == events


def test_a_cluster_runs_on_etcd_over_tls(tmp_path):
    authority, authority_key = certificate(tmp_path, "authority")
    signed = ("-CA", authority, "-CAkey", authority_key, "-addext", "basicConstraints=CA:FALSE")
    (server, server_key), (client, key) = (certificate(tmp_path, name, *signed) for name in ("etcd", "root"))
    cluster = Cluster(
        *(
            "--cert-file",
            server,
            "--key-file",
            server_key,
            "--client-cert-auth",
            "--trusted-ca-file",
            authority,
        ),
        ETCD_AUTH_CA=authority.read_text(),
        ETCD_AUTH_CLIENT_CERT=client.read_text(),
        ETCD_AUTH_CLIENT_KEY=key.read_text(),
    )
    cluster.env["ETCD_ENDPOINTS"] = f"https://127.0.0.1:{cluster.etcd_port}"
    with cluster:
        front = cluster.front = cluster.frontend()
        (worker,) = cluster.simulated("m", 1)
        assert post(front, COMPLETIONS, model="m", prompt="hi", max_tokens=2)[0] == 200
        assert http("PATCH", f"{front.url}/draftlane/policy", {"depth": 3, "weight": 0})[0] == 200
        wait_for(lambda: "Policy: depth 3" in worker.log, "the policy")
        wait_for(lambda: "Every lane of this model has weight 0" in front.log, "the warning")

        stranger = certificate(tmp_path, "stranger")[0].read_text()
        refused = draftlane("frontend", "--http-port", "0", env=cluster.env | {"ETCD_AUTH_CA": stranger})
        assert (refused.returncode, "ETCD_AUTH_CA" in refused.stderr) == (1, True), refused.stderr

        worker.popen.kill()
        wait_for(lambda: "is evicted" in front.log, "the eviction")


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"ETCD_AUTH_CA": "/etc/ca.pem"}, "PEM text in ETCD_AUTH_CA"),
        ({"ETCD_AUTH_CLIENT_KEY": ""}, "PEM text in ETCD_AUTH_CLIENT_KEY"),
        ({"ETCD_ENDPOINTS": "https://a,http://b"}, "every address"),
        ({"ETCD_ENDPOINTS": "http://a"}, "every address"),
        ({"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": "sesame"}, "common name"),
    ],
)
def test_tls_settings_that_cannot_work_are_named(monkeypatch, variables, advice):
    pem = {f"ETCD_AUTH_{name}": "-----BEGIN X-----" for name in ("CA", "CLIENT_CERT", "CLIENT_KEY")}
    for name, value in (pem | {"ETCD_ENDPOINTS": "https://a"} | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=advice):
        Servers.from_environment()
