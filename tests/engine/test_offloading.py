"""vLLM's offloading connector on each role, with an EAGLE-3 drafter and a cache of twelve blocks."""

import random
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.support.api import COMPLETIONS, answer
from tests.support.checkpoints import write_pair
from tests.support.offloading import offloading_flags
from tests.support.processes import Cluster, http, wait_for

BLOCK = 128
COMMON = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024", "--depth", "4")
COMMON += ("--kv-cache-memory-bytes", "400M", "--num-gpu-blocks-override", "12", "--no-mix-ngram")
RELOADED = 5 * BLOCK
"""Of a history's six whole blocks. vLLM may compute the last one again for the drafter."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pair, disk = write_pair("eagle3", tmp_path_factory.mktemp("pair")), tmp_path_factory.mktemp("disk")
    with Cluster() as cluster:

        def start(role):
            flags = offloading_flags(0.05, is_split=role != "agg", has_disk=role == "agg")
            flags += ("--kv-offloading-dir", disk) if role == "agg" else ("--role", role)
            return cluster.worker(*COMMON, "--speculate", pair.speculate, *flags, model=pair.target)

        cluster.auto, cluster.always = cluster.frontend(), cluster.frontend("--remote-prefill", "always")
        cluster.start, cluster.disk = start, disk
        cluster.roles = {role: start(role) for role in ("agg", "prefill", "decode")}
        for front in (cluster.auto, cluster.always):
            cluster.wait_for_workers(front, 2)
        cluster.lane = {lane["role"]: lane["lane"] for lane in cluster.auto.lanes()}
        for front in (cluster.auto, cluster.always):
            wait_for(lambda front=front: place(ask(cluster, "decode", [3, 4], front)) == "remote", "KV", 300)
        yield cluster
        assert [worker.stop() for worker in cluster.roles.values()] == [0, 0, 0]


def history(seed):
    return random.Random(seed).choices(range(97, 123), k=6 * BLOCK + 20)


def ask(cluster, role, prompt, front=None, **body):
    speculation = {"lane": cluster.lane[role], "report": True}
    body = {"model": "m", "prompt": prompt, "temperature": 0, "max_tokens": 32, **body}
    return answer(front or cluster.auto, COMPLETIONS, speculation=speculation, **body)


def place(response):
    return response["speculation"]["prefill"]


def cached(response):
    return response["usage"]["prompt_tokens_details"]["cached_tokens"]


def evict(cluster, role):
    for seed in range(3):
        ask(cluster, role, history(seed), cluster.always, max_tokens=1, cache_salt=uuid4().hex)


def total(front, metric, *labels):
    lines = http("GET", f"{front.url}/metrics")[2].decode().splitlines()
    found = [line for line in lines if line.startswith(metric) and all(each in line for each in labels)]
    return sum(float(line.split()[-1]) for line in found)


def loaded(cluster, role):
    worker = f'worker="{cluster.roles[role].worker_id}"'
    return total(cluster.auto, "vllm:external_prefix_cache_hits_total", worker)


def assert_same(again, first):
    """A drafter without its KV would be accepted less. One step in 200 has no drafts, as a baseline."""
    assert again["choices"] == first["choices"]
    ours, theirs = again["speculation"], first["speculation"]
    assert 0 < theirs["accepted"] < theirs["drafted"]
    if ours["drafted"] - 4 * ours["steps"] == theirs["drafted"] - 4 * theirs["steps"]:
        assert ours["accepted"] == theirs["accepted"]
    assert abs(ours["steps"] - theirs["steps"]) <= 1


def test_an_aggregated_worker_loads_what_it_evicted_and_after_a_restart_what_is_on_disk(cluster):
    first = ask(cluster, "agg", history(10))
    evict(cluster, "agg")
    from_memory = ask(cluster, "agg", history(10))
    wait_for(lambda: loaded(cluster, "agg") >= RELOADED, "the worker to count what it loaded")

    processes = psutil.Process(cluster.roles["agg"].popen.pid).children(recursive=True)
    maps = "".join(Path(f"/proc/{each.pid}/maps").read_text() for each in processes).splitlines()
    assert {line.endswith("(deleted)") for line in maps if "vllm_offload_" in line} == {True}
    assert cluster.roles["agg"].stop() == 0
    cluster.roles["agg"] = cluster.start("agg")
    wait_for(lambda: cluster.roles["agg"].worker_id, "the new worker", 600)
    cluster.wait_for_workers(cluster.auto, 2)
    from_disk = ask(cluster, "agg", history(10))

    assert (cached(first), place(first)) == (0, "local")
    for again in (from_memory, from_disk):
        assert cached(again) >= RELOADED
        assert_same(again, first)
    assert cached(ask(cluster, "agg", history(10), cache_salt="another tenant")) == 0
    assert [folder.stat().st_mode & 0o777 for folder in cluster.disk.iterdir()] == [0o700]


@pytest.mark.parametrize("salt", [None, "a tenant"])
def test_a_history_that_the_decode_worker_has_offloaded_is_prefilled_there(cluster, salt):
    prompt = history(11)
    first = ask(cluster, "decode", prompt, cache_salt=salt)
    evict(cluster, "decode")
    again = ask(cluster, "decode", prompt, cache_salt=salt)

    assert (place(first), place(again)) == ("remote", "local")
    assert cached(again) >= RELOADED
    assert_same(again, first)
    assert place(ask(cluster, "decode", prompt, cluster.always, cache_salt=salt)) == "remote"
    lane = f'lane="{cluster.lane["decode"]}"'
    for where in ('where="local"', 'where="remote"'):
        wait_for(lambda where=where: total(cluster.auto, "draftlane_prefills_total", lane, where), where)


def test_a_prefill_worker_hands_over_what_it_loads(cluster):
    first = ask(cluster, "decode", history(12), cluster.always)
    evict(cluster, "decode")
    before = loaded(cluster, "prefill")
    again = ask(cluster, "decode", history(12), cluster.always)

    assert again["speculation"]["transferred_prompt_tokens"] >= len(history(12)) - 1
    assert_same(again, first)
    wait_for(lambda: loaded(cluster, "prefill") >= before + RELOADED, "the worker to count what it loaded")
