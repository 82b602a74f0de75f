"""Several faults at once, and components that are at fault themselves, under streams that are checked."""

import base64
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.api import COMPLETIONS, answer, post
from tests.support.processes import Cluster, http, wait_for
from tests.support.traffic import Traffic

thorough = pytest.mark.thorough


def transferred(front, token=7):
    body = post(front, COMPLETIONS, model="m", prompt=[token] * 9, max_tokens=1, speculation={"report": True})
    return body[2]["speculation"]["transferred_prompt_tokens"]


@pytest.mark.parametrize(
    ("server", "fault"),
    [
        ("etcd", signal.SIGKILL),
        ("nats", signal.SIGKILL),
        pytest.param(None, signal.SIGKILL, marks=thorough),
        pytest.param(None, signal.SIGSTOP, marks=thorough),
        pytest.param("etcd", signal.SIGSTOP, marks=thorough),
    ],
)
def test_decode_serves_alone_when_a_node_takes_prefill_a_decode_worker_and_a_server(server, fault):
    with Cluster() as cluster:
        front = cluster.front = cluster.frontend()
        lost, _ = cluster.simulated("m", 2, "--role", "decode")
        prefill = cluster.prefill("m")
        assert transferred(front) == 9
        with Traffic(front.url, streams=20, tokens=60) as load:
            if server:
                getattr(cluster, server).popen.kill()
            for worker in (prefill, lost):
                worker.popen.send_signal(fault)
            load.wait_for_new_answers()
        assert not load.failures()
        assert front.is_ready()
        assert transferred(front, token=8) == 0
        for worker in (prefill, lost):
            worker.popen.kill()


def test_streams_get_past_many_dead_workers_that_are_still_listed():
    """Each costs a stream up to two attempts: one as a standby for prefill, and one to decode."""
    with Cluster() as cluster:
        front = cluster.front = cluster.frontend()
        _, *lost = cluster.simulated("m", 5, "--role", "decode")
        lost.append(cluster.prefill("m"))
        with Traffic(front.url, streams=20, tokens=60) as load:
            for worker in lost:
                worker.popen.kill()
            load.wait_for_new_answers()
        assert not load.failures()


def test_a_prompt_waits_for_a_busy_prefill_worker_only_under_always_or_with_moriio(tmp_path):
    """While that worker is busy, the pipeline prefers the standbys. Their template is not its own."""
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")

    def places(front, model):
        def ask(token):
            body = {"prompt": [token] * 9, "max_tokens": 1, "speculation": {"report": True}}
            return answer(front, COMPLETIONS, model=model, **body)["speculation"]["prefill"]

        with ThreadPoolExecutor(16) as pool:
            return set(pool.map(ask, range(16)))

    with Cluster() as cluster:
        auto, always = cluster.frontend(), cluster.frontend("--remote-prefill", "always")
        cluster.front, workers = auto, []
        for connector in ("nixl", "moriio"):
            flags = ("--connector", connector)
            workers += cluster.simulated(
                connector, 1, "--role", "decode", "--chat-template", template, *flags
            )
            workers.append(cluster.prefill(connector, "--sim-step-ms", "300", *flags))
        cluster.wait_for_workers(always, 2)
        assert places(always, "nixl") == {"remote"}
        assert places(auto, "nixl") == {"remote", "local"}
        assert places(auto, "moriio") == {"remote"}
        assert "Rejected incompatible" not in auto.log
        assert [worker.stop() for worker in workers] == [0] * 4


def fill_etcd(cluster):
    value = base64.b64encode(bytes(500_000)).decode()
    for number in itertools.count():
        key = base64.b64encode(b"filler/%d" % number).decode()
        status, _, body = http(
            "POST", f"{cluster.env['ETCD_ENDPOINTS']}/v3/kv/put", {"key": key, "value": value}
        )
        if status != 200:
            assert b"space exceeded" in body
            return


def test_a_full_etcd_stops_no_request_and_is_named():
    with Cluster("--quota-backend-bytes", 2**22) as cluster:
        front = cluster.front = cluster.frontend()
        killed, worker = cluster.simulated("m", 2)
        with Traffic(front.url, tokens=40) as load:
            fill_etcd(cluster)
            wait_for(lambda: all("is full (NOSPACE)" in each.log for each in (front, worker)), "the cause")
            killed.popen.kill()
            wait_for(lambda: "is evicted" in front.log, "the eviction")
            load.wait_for_new_answers()
        assert not load.failures()
        assert "Registering" not in front.log + worker.log
        status, _, body = http("PATCH", f"{front.url}/draftlane/policy", {"depth": 1})
        assert (status, b"NOSPACE" in body) == (503, True)
        late = cluster.frontend()
        assert (late.popen.wait(60), "NOSPACE" in late.log) == (1, True)


@pytest.mark.parametrize("rounds", [2, pytest.param(8, marks=thorough)])
def test_a_worker_that_is_evicted_again_and_again_comes_back_and_leaks_nothing(rounds):
    with Cluster(DRAFTLANE_STALL_SECONDS="4") as cluster:
        front = cluster.front = cluster.frontend()
        (worker,) = cluster.simulated("m", 1)
        process, usage = psutil.Process(worker.popen.pid), []
        for evictions in range(1, rounds + 1):
            process.suspend()
            wait_for(lambda evictions=evictions: front.log.count("is evicted") == evictions, "the eviction")
            process.resume()
            wait_for(front.is_ready, "the frontend")
            assert post(front, COMPLETIONS, model="m", prompt="hi", max_tokens=1)[0] == 200
            usage.append((process.num_threads(), process.num_fds()))
        (threads, descriptors), (last_threads, last_descriptors) = usage[0], usage[-1]
        assert last_threads < threads + 7 and last_descriptors < descriptors + 10, "a runtime was left behind"
        assert "Registering" not in worker.log


@pytest.mark.parametrize("rounds", [3, pytest.param(15, marks=thorough)])
def test_a_frontend_that_is_short_of_cpu_keeps_its_lease_and_evicts_nobody(rounds):
    with Cluster(DRAFTLANE_STALL_SECONDS="4") as cluster:
        front = cluster.front = cluster.frontend()
        cluster.simulated("m", 2)
        process = psutil.Process(front.popen.pid)
        for _ in range(rounds):
            process.suspend()
            time.sleep(3.5)  # Longer than each of its timeouts.
            process.resume()
            time.sleep(0.002)
        assert post(front, COMPLETIONS, model="m", prompt="hi", max_tokens=1)[0] == 200
        assert "evicted" not in front.log and "Registering" not in front.log
