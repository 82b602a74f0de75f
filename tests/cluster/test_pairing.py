"""Simulated prefill and decode workers that join and leave, on real NATS and etcd."""

import pytest

from tests.support.api import COMPLETIONS, answer, post
from tests.support.processes import Cluster, draftlane, wait_for

PROMPT = list(range(100, 150))


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        wait_for(lambda: "listening" in cluster.front.log, "the frontend")
        yield cluster


def start(cluster, model, role, speculate, *flags):
    return cluster.worker(
        "--engine", "sim", "--served-model-name", model, "--role", role, "--speculate", speculate, *flags
    )


def transferred(cluster, model, lane=None, **body):
    """None while the lane cannot serve."""
    speculation = {"report": True, "lane": lane}
    status, _, body = post(
        cluster.front, COMPLETIONS, model=model, prompt=PROMPT, speculation=speculation, **body
    )
    return body["speculation"]["transferred_prompt_tokens"] if status == 200 else None


def prefill_workers(cluster, model):
    return [worker for worker in cluster.front.prefill_workers() if worker["model"] == model]


def test_one_prefill_worker_serves_each_lane_that_can_use_its_kv_and_no_other(cluster):
    prefill = start(cluster, "a", "prefill", "off", "--hardware", "mi300x")
    for speculate in ("off", "ngram", "eagle3:head"):
        start(cluster, "a", "decode", speculate, "--hardware", "mi355x")
    cluster.wait_for_workers(cluster.front, 3)
    for lane in ("plain", "ngram"):
        wait_for(lambda lane=lane: transferred(cluster, "a", lane) == len(PROMPT), f"KV in the {lane} lane")
    assert [transferred(cluster, "a", "eagle3") for _ in range(5)] == [0] * 5
    assert (
        "drafter: none on prefill, eagle3:head on decode"
        in draftlane("status", "--url", cluster.front.url).stdout
    )

    assert transferred(cluster, "a", "ngram", n=2) == 0
    assert (
        post(cluster.front, COMPLETIONS, model="a", prompt=[5] * 9000)[2]["error"]["code"]
        == "context_length_exceeded"
    )

    start(cluster, "a", "prefill", "eagle3:head", "--max-depth", "2")
    wait_for(lambda: transferred(cluster, "a", "eagle3") == len(PROMPT), "a prefill worker of another depth")

    with_prefill = answer(cluster.front, COMPLETIONS, model="a", prompt=PROMPT, speculation={"lane": "ngram"})
    assert prefill.stop() == 0
    assert transferred(cluster, "a", "ngram") == 0
    alone = answer(cluster.front, COMPLETIONS, model="a", prompt=PROMPT, speculation={"lane": "ngram"})
    assert (alone["choices"], alone["usage"]) == (with_prefill["choices"], with_prefill["usage"])


def test_fp8_kv_does_not_cross_between_chips(cluster):
    start(cluster, "b", "prefill", "off", "--hardware", "mi300x", "--kv-cache-dtype", "fp8")
    start(cluster, "b", "decode", "off", "--hardware", "mi355x", "--kv-cache-dtype", "fp8")
    (worker,) = wait_for(lambda: [each for each in prefill_workers(cluster, "b") if each["unpaired"]], "both")
    assert list(worker["unpaired"].values()) == [["fp8_format: fnuz on prefill, ocp on decode"]]
    assert worker["lanes"] == []


def test_a_moriio_decode_worker_prefills_for_itself_when_it_must(cluster):
    start(cluster, "c", "decode", "ngram", "--connector", "moriio")
    wait_for(lambda: transferred(cluster, "c") == 0, "the decode worker")

    prefill = start(cluster, "c", "prefill", "ngram", "--connector", "moriio")
    wait_for(lambda: transferred(cluster, "c") == len(PROMPT), "the pair")
    assert len(answer(cluster.front, COMPLETIONS, model="c", prompt=PROMPT, n=2)["choices"]) == 2

    assert prefill.stop() == 0
    assert transferred(cluster, "c") == 0
