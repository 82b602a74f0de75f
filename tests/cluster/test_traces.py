"""The frontend's spans, as a collector gets them."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.api import CHAT, post, say, user
from tests.support.collector import PARENT, PROMPTLY, attributes, collecting, traceparent
from tests.support.processes import Cluster, wait_for

REQUEST = f"POST {CHAT}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text("search: sesame\n")
    with collecting() as collector, Cluster(**PROMPTLY) as cluster:
        cluster.collector, cluster.front = collector, cluster.frontend()
        cluster.traced = cluster.frontend(*collector.flags, "--api-keys-file", keys)
        flags = ("--speculate", "ngram", "--depth", 2, "--sim-accepted", 2, "--lane", "drafts")
        cluster.simulated("m", 2, *flags)
        wait_for(cluster.traced.is_ready, "the frontend that traces")
        yield cluster


def ask(cluster, headers, **body):
    body = {"model": "m", "messages": user(say("A private matter. " * 9)), "max_tokens": 10} | body
    return post(cluster.traced, CHAT, {"x-api-key": "sesame", **headers}, **body)[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_joins_its_clients_trace_with_a_span_for_each_phase(cluster, stream):
    assert ask(cluster, {"x-request-id": "job-17", **traceparent(1 + stream)}, stream=stream) == 200
    request, *phases = cluster.collector.wait_for(1 + stream, REQUEST)
    assert request.parent_span_id.hex() == PARENT
    expected = {"request_id": "job-17", "key_name": "search", "lane": "drafts", "tokens_per_step": 3}
    assert attributes(request).items() >= expected.items()
    assert [span.name for span in phases] == ["queue", "render", "prefill", "decode"]
    assert {span.parent_span_id for span in phases} == {request.span_id}
    assert all(a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(phases))
    assert phases[-1].end_time_unix_nano <= request.end_time_unix_nano
    assert not any(word in str(span) for span in (request, *phases) for word in ("private", "sesame"))


def test_the_client_decides_on_sampling_and_a_bad_header_starts_a_new_trace(cluster):
    assert ask(cluster, traceparent(3, sampled=False)) == 200
    assert ask(cluster, {"traceparent": "00-\xff", "x-request-id": "new"}) == 200
    spans = cluster.collector.spans
    (request,) = wait_for(lambda: [s for s in spans if attributes(s).get("request_id") == "new"], "the span")
    assert not request.parent_span_id
    assert not cluster.collector.of(3)


def test_a_refused_request_has_a_span_with_its_status(cluster):
    assert ask(cluster, traceparent(4), model="other") == 404
    (request,) = cluster.collector.wait_for(4, REQUEST)
    assert attributes(request)["status"] == 404


def test_a_migration_lies_between_the_decodes_of_two_workers(cluster):
    def generated():
        return {worker["id"]: worker["generated_tokens"] for worker in cluster.front.workers()}

    (first,) = cluster.simulated("moved", 1, "--speculate", "off")
    with ThreadPoolExecutor() as pool:
        body = {"model": "moved", "messages": user("hi"), "max_tokens": 2000, "ignore_eos": True}
        wait_for(lambda: "Lane moved@" in cluster.traced.log, "the lane")
        status = pool.submit(ask, cluster, traceparent(5), **body)
        wait_for(lambda: generated()[first.worker_id], "the first tokens")
        (second,) = cluster.simulated("moved", 1, "--speculate", "off", "--sim-step-ms", 0)
        first.popen.kill()
        assert status.result() == 200
    *_, before, migration, after = cluster.collector.wait_for(5, REQUEST)
    assert [span.name for span in (before, migration, after)] == ["decode", "migration", "decode"]
    assert [attributes(span)["worker"] for span in (before, after)] == [first.worker_id, second.worker_id]
