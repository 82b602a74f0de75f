"""NATS and etcd go away under 16 streams. Each case has its own cluster, and all wait at the same time."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import COMPLETIONS, post
from tests.support.processes import CREDENTIALS, Cluster, draftlane, http, wait_for
from tests.support.traffic import Traffic

OUTAGE_SECONDS = 60
SLOW = ("--sim-step-ms", "200")


def pin(front, depth):
    wait_for(lambda: http("PATCH", f"{front.url}/draftlane/policy", {"depth": depth})[0] == 200, "etcd")
    wait_for(lambda: depth_in_force(front) == {depth}, "the policy")


def depth_in_force(front):
    return {each["policy"]["depth"] for lane in front.lanes() if lane["method"] for each in lane["workers"]}


def start(cluster):
    cluster.front = cluster.frontend()
    return [*cluster.simulated("m", 1, *SLOW), *cluster.simulated("m", 1, "--speculate", "off", *SLOW)]


def nats_and_the_router_are_down():
    with Cluster() as cluster:
        routers = cluster.router(), cluster.router()
        workers, front = start(cluster), cluster.front
        with Traffic(front.url, tokens=40) as load:
            for process in (routers[0], cluster.nats):
                process.popen.kill()
            time.sleep(OUTAGE_SECONDS)
            assert front.is_ready()
            cluster.start_nats()
            wait_for(lambda: len(front.workers()) == 2 and "NATS is back" in routers[1].log, "the reports")
            pin(front, 2)
            route = post(front, COMPLETIONS, model="m", prompt="hi", max_tokens=2)[1]["x-draftlane-route"]
            assert "ngram-" in route and "plain-" in route
        assert not load.failures()
        assert "evicted" not in front.log
        assert [each.stop() for each in (routers[1], *workers)] == [0] * 3


def etcd_is_down():
    with Cluster() as cluster:
        workers, front = start(cluster), cluster.front
        pin(front, 3)
        with Traffic(front.url, tokens=40) as load:
            cluster.etcd.popen.send_signal(signal.SIGSTOP)
            time.sleep(OUTAGE_SECONDS / 3)
            cluster.etcd.popen.kill()
            assert workers[1].stop() == 0
            time.sleep(OUTAGE_SECONDS * 2 / 3)
            assert http("PATCH", f"{front.url}/draftlane/policy", {"depth": 1})[0] == 503
            assert depth_in_force(front) == {3}
            cluster.start_etcd()
            pin(front, 2)
        assert not load.failures()
        assert "Registering" not in front.log + workers[0].log


def etcd_outlasts_the_lease_and_then_comes_back_empty():
    with Cluster(ETCD_LEASE_TTL="10") as cluster:
        front = cluster.front = cluster.frontend()
        (decode,) = cluster.simulated("m", 1, "--role", "decode", *SLOW)
        prefill = cluster.prefill("m")
        pin(front, 3)

        def transfers():
            body = post(
                front, COMPLETIONS, model="m", prompt=[7] * 9, max_tokens=1, speculation={"report": True}
            )[2]
            return body.get("speculation", {}).get("transferred_prompt_tokens")

        with Traffic(front.url, tokens=40) as load:
            for terms, (seconds, empty) in enumerate([(15, False), (0, True)], start=2):
                cluster.etcd.popen.kill()
                time.sleep(seconds)
                cluster.start_etcd(empty)
                wait_for(lambda terms=terms: decode.log.count("serves m in lane") >= terms, "decode")
                wait_for(lambda terms=terms: prefill.log.count("Paired with") >= terms, "prefill")
                wait_for(transfers, "the pair")
            load.wait_for_new_answers()
        assert load.verdicts().keys() <= {"whole", "error"}, load.failures()
        assert json.loads(http("GET", f"{front.url}/draftlane/policy")[2])["lanes"][0]["depth"] == 3
        assert decode.log.count("Loading") == 1


def tokens_expire():
    signed = f"jwt,priv-key={__file__},sign-method=HS256,ttl=20s"  # Any bytes do as a key.
    with Cluster("--auth-token", signed, **CREDENTIALS) as cluster:
        router, front = cluster.router(), cluster.frontend()
        cluster.front = front
        (first,) = cluster.simulated("m", 1, *SLOW)
        for variable in ("NATS_AUTH_TOKEN", "ETCD_AUTH_PASSWORD"):
            refused = draftlane("frontend", "--http-port", "0", env=cluster.env | {variable: "not-sesame"})
            assert (refused.returncode, variable in refused.stderr) == (1, True), refused.stderr
            assert "sesame" not in refused.stderr
        with Traffic(front.url, tokens=40) as load:
            wait_for(
                lambda: first.log.count("serves m in lane") >= 2 and "Registering" in front.log, "new tokens"
            )
            pin(front, 2)
            cluster.simulated("m", 1, "--speculate", "off", *SLOW)
            assert first.stop() == 0
            load.wait_for_new_answers()
        assert not load.failures()
        assert "sesame" not in front.log + first.log + router.log


CASES = [
    nats_and_the_router_are_down,
    etcd_is_down,
    etcd_outlasts_the_lease_and_then_comes_back_empty,
    tokens_expire,
]


@pytest.fixture(scope="module")
def running(request):
    chosen = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    with ThreadPoolExecutor(len(CASES)) as pool:
        yield {case: pool.submit(case) for case in chosen}


@pytest.mark.parametrize("case", CASES)
def test_the_fleet_serves_through(case, running):
    running[case].result()
