"""What a supervisor or a firewall sees of each component: probes, the ready file, ports and JSON logs."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from http.client import HTTPConnection

import aetcd
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftlane.cluster.settings import free_ports
from tests.support.api import COMPLETIONS, answer
from tests.support.processes import DRAFTLANE, Cluster, Process, draftlane, free_port, http, wait_for

SIM = ("--engine", "sim", "--served-model-name", "m", "--speculate", "off")
PORTS = range(first := free_ports(40), first + 40)


def status(component, path, method="GET"):
    with suppress(OSError):
        return http(method, f"http://127.0.0.1:{component.probe_port}{path}")[0]


def samples(component):
    url = f"http://127.0.0.1:{component.probe_port}/metrics"
    text = http("GET", url, headers={"authorization": "Bearer sesame"})[2].decode()
    return {each.name: each for family in text_string_to_metric_families(text) for each in family.samples}


def probed(start, *flags, **options):
    port = free_port()
    component = start(*flags, "--probe-port", port, **options)
    component.probe_port = port
    return component


def wait_until_ready(*components):
    wait_for(lambda: all(status(each, "/ready") == 200 for each in components), "readiness", seconds=180)


@pytest.fixture(scope="module")
def cluster():
    ports = f"{PORTS[0]}-{PORTS[-1]}"
    with Cluster(
        DRAFTLANE_LOG_FORMAT="json", DRAFTLANE_PORTS=ports, DRAFTLANE_METRICS_KEY="sesame"
    ) as cluster:
        cluster.front = probed(cluster.frontend)
        cluster.lane_router = cluster.enter_context(probed(Process, *DRAFTLANE, "router", env=cluster.env))
        cluster.first = probed(cluster.worker, *SIM)
        cluster.components = cluster.front, cluster.lane_router, cluster.first
        wait_until_ready(*cluster.components)
        yield cluster


def test_every_component_answers_probes_and_has_metrics_of_its_own(cluster):
    for component in cluster.components:
        paths = "/live", "/ready", "/metrics", "/v1"
        assert [status(component, path, "HEAD") for path in paths] == [200, 200, 401, 404]
    for path in ("/health", "/live", "/ready"):
        assert http("HEAD", cluster.front.url + path)[::2] == (200, b"")

    answer(cluster.front, COMPLETIONS, model="m", prompt="hi", max_tokens=4)
    wait_for(lambda: samples(cluster.first)["vllm:generation_tokens_total"].value, "the worker's count")
    assert samples(cluster.first)["vllm:num_requests_waiting"].labels["worker"] == cluster.first.worker_id
    assert samples(cluster.front)["draftlane_ready"].value == 1
    assert samples(cluster.lane_router)["process_cpu_seconds_total"].value > 0


async def test_components_listen_only_on_the_named_ports_also_after_registering_again(cluster):
    async with aetcd.Client("127.0.0.1", cluster.etcd_port) as etcd:
        for lease in {each.lease for each in await etcd.get_prefix(b"draftlane/evicted/")}:
            await etcd.revoke_lease(lease)
    wait_for(lambda: cluster.first.log.count(" serves ") == 2, "the worker to register again")
    wait_for(lambda: "Registering in etcd again" in cluster.front.log, "the frontend to register again")
    request = {"model": "m", "prompt": "hi", "max_tokens": 4}
    headers = {"content-type": "application/json"}
    wait_for(lambda: http("POST", cluster.front.url + COMPLETIONS, request, headers)[0] == 200, "an answer")

    for component in (cluster.front, cluster.first):
        sockets = psutil.Process(component.popen.pid).net_connections()
        listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        others = listening - {component.probe_port, int(cluster.front.url.rpartition(":")[2])}
        assert others
        assert others <= set(PORTS)


def test_a_draining_worker_is_live_but_not_ready(cluster, tmp_path):
    ready_file = tmp_path / "ready"
    flags = (*SIM, "--served-model-name", "slow", "--sim-step-ms", "100")
    worker = probed(cluster.worker, *flags, env={"DRAFTLANE_READY_FILE": str(ready_file)})
    wait_until_ready(worker)
    assert ready_file.exists()
    wait_for(lambda: [lane["ready"] for lane in cluster.front.lanes()] == [True, True], "its lane")
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(answer, cluster.front, COMPLETIONS, model="slow", prompt="hi", max_tokens=40)
        wait_for(lambda: samples(worker)["vllm:num_requests_running"].value, "the request")
        worker.popen.terminate()
        wait_for(lambda: status(worker, "/ready") == 503, "the end of readiness")
        assert (status(worker, "/live"), ready_file.exists(), pending.done()) == (200, False, False)
        assert pending.result()["usage"]["completion_tokens"] == 40
    assert worker.popen.wait(60) == 0


def test_a_frontend_serves_through_its_drain_delay_and_lets_go_of_kept_connections(cluster):
    front = probed(cluster.frontend, "--drain-delay", "3")
    wait_until_ready(front)

    def send(connection, **body):
        body = json.dumps({"model": "m", "prompt": "hi", "ignore_eos": True, **body})
        connection.request("POST", COMPLETIONS, body, {"content-type": "application/json"})
        return connection.getresponse()

    address = front.url.removeprefix("http://")
    with closing(HTTPConnection(address)) as long, closing(HTTPConnection(address)) as late:
        stream = send(long, max_tokens=600, stream=True)
        front.popen.terminate()
        wait_for(lambda: status(front, "/ready") == 503, "the end of readiness")
        assert http("GET", f"{front.url}/health")[0] == 503
        assert send(late, max_tokens=1).status == 200

        # The stream outlasts the delay, and its headers did not say that the connection would close.
        assert stream.read().endswith(b"data: [DONE]\n\n")
        last = send(long, max_tokens=1)
        assert (last.status, last.headers["connection"]) == (200, "close")
    assert front.popen.wait(60) == 0


def test_every_line_of_the_logs_is_json_with_a_date(cluster):
    failed = draftlane("router", "--probe-port", cluster.lane_router.probe_port, env=cluster.env)
    logs = [(failed.stdout + failed.stderr).splitlines(), *(each.lines for each in cluster.components)]
    entries = [json.loads(line) for log in logs for line in log]
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in entries)
    assert (failed.returncode, entries[0]["level"]) == (1, "error")
    assert "Check --probe-port" in entries[0]["message"]
    assert ("info", "Router ready") in [(entry["level"], entry["message"]) for entry in entries]


def test_a_crash_is_one_entry_of_the_json_log(cluster):
    program = "from draftlane.cli import logs; logs.configure(); import absent"
    crashed = subprocess.run([sys.executable, "-c", program], env=cluster.env, capture_output=True, text=True)
    entry = json.loads(crashed.stderr)
    assert (crashed.returncode, entry["level"]) == (1, "error")
    assert entry["exception"].endswith("No module named 'absent'")
