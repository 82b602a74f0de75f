"""`--api-server-count`: several processes act as one frontend."""

import json
import signal
import socket
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import psutil
import pytest

from draftlane.child_cleanup import API_SERVER_MARK
from tests.support.api import COMPLETIONS, answer, post, unread_request
from tests.support.metrics import Scrape
from tests.support.processes import SMALL_MODEL, Cluster, http, serve, wait_for, wait_until_gone

SIM = ("--engine", "sim", "--served-model-name", "m", "--max-depth", "4")
TWO = ("--api-server-count", "2", "--max-requests", "2")
REQUEST = {"model": "m", "prompt": [5, 6, 7]}


def processes(server):
    first = psutil.Process(server.popen.pid)
    (second,) = (child for child in first.children() if API_SERVER_MARK in child.cmdline())
    return first, second


@contextmanager
def only(server, index):
    """Meanwhile new connections go to that process, since the other is stopped."""
    other = processes(server)[1 - index]
    other.suspend()
    try:
        wait_for(lambda: other.status() == psutil.STATUS_STOPPED, "the other process to stop")
        yield
    finally:
        other.resume()


def in_flight(server):
    return Scrape(server).sum("draftlane_requests_in_flight")


@pytest.fixture(scope="module")
def front():
    with Cluster() as cluster:
        front = cluster.frontend(*TWO)
        cluster.worker(*SIM)
        cluster.wait_for_workers(front, 1)
        yield front


def test_metrics_and_status_add_up(front):
    def counts():
        scrape = Scrape(front)
        assert len(scrape.values("vllm:num_requests_running")) == 1
        return [
            scrape.sum("draftlane_usage_completion_tokens_total") / 4,
            scrape.sum("draftlane_routed_requests_total"),
            scrape.sum("draftlane_request_errors_total", status="404"),
            scrape.sum("http_requests_total", handler=COMPLETIONS, status="2xx"),
            scrape.sum("dynamo_frontend_time_to_first_token_seconds_bucket", le="+Inf"),
            front.lanes()[0]["routed"].get("only-lane", 0),
        ]

    before = counts()
    for index in (0, 1, 1):
        with only(front, index):
            answer(front, COMPLETIONS, **REQUEST, max_tokens=4)
            assert post(front, COMPLETIONS, model="other", prompt="hi")[0] == 404
    assert counts() == [count + 3 for count in before]
    assert Scrape(front).values("dynamo_frontend_model_context_length") == [8192]


def test_the_limit_covers_all_processes(front):
    with ExitStack() as streams:
        for index in (0, 1):
            with only(front, index):
                stream = unread_request(front, COMPLETIONS, **REQUEST, max_tokens=8000, stream=True)
                assert streams.enter_context(stream).recv(12) == b"HTTP/1.1 200"
        assert in_flight(front) == 2
        for index in (0, 1):
            with only(front, index):
                assert post(front, COMPLETIONS, **REQUEST)[2]["error"]["code"] == "max_requests"
    wait_for(lambda: in_flight(front) == 0, "the streams to end")
    answer(front, COMPLETIONS, **REQUEST)


def test_a_burst_of_connections_is_shared(front):
    """Even if one process is slow to wake."""
    address = ("127.0.0.1", urlsplit(front.url).port)

    def accepted(process):
        return sum(bool(each.raddr) and each.laddr == address for each in process.net_connections())

    with ExitStack() as stack:
        with only(front, 0):
            for _ in range(600):
                stack.enter_context(socket.create_connection(address))
        wait_for(lambda: sum(map(accepted, processes(front))) >= 600, "all to be accepted")
        assert min(map(accepted, processes(front))) >= 50


def test_the_death_of_one_process_ends_the_frontend():
    with Cluster() as cluster:
        doomed = cluster.frontend(*TWO)
        wait_for(lambda: doomed.assert_alive() or "listening" in doomed.log, "the frontend")
        processes(doomed)[1].kill()
        assert doomed.popen.wait(60) == 1
        assert "has ended with status -9" in doomed.log


def test_serve_shares_its_worker_and_policy_and_drains_every_process():
    with serve(SMALL_MODEL, *SIM, *TWO) as server:
        first, second = processes(server)
        with only(server, 1):  # The worker is in the first process, so it is stopped too.
            assert http("PATCH", f"{server.url}/draftlane/policy", {"depth": 3})[0] == 200
        wait_for(lambda: server.workers()[0]["policy"]["depth"] == 3, "the worker to follow")
        with only(server, 0):
            assert json.loads(http("GET", f"{server.url}/draftlane/policy")[2])["lanes"][0]["depth"] == 3

        with ExitStack() as stack:
            with only(server, 1):
                request = unread_request(server, COMPLETIONS, **REQUEST, max_tokens=300, stream=True)
                stream = stack.enter_context(request)
                port = stream.getsockname()[1]
                wait_for(
                    lambda: any(each.raddr and each.raddr.port == port for each in second.net_connections()),
                    "the second process to accept",
                )
            assert stream.recv(12) == b"HTTP/1.1 200"
            for process in (first, second):  # As a service manager does.
                process.send_signal(signal.SIGTERM)
            assert b"data: [DONE]" in stream.makefile("rb").read()
        assert server.popen.wait(60) == 0
        wait_until_gone([second])
