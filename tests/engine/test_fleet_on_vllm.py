"""Real vLLM workers in one plain lane, on real NATS and etcd."""

import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import psutil
import pytest

from tests.support.api import COMPLETIONS, answer
from tests.support.processes import Cluster, wait_for, wait_until_gone
from tests.support.traffic import Traffic

PREFIX_TOKENS = 300
FLAGS = ("--served-model-name", "m", "--speculate", "off", "--max-model-len", 1024, "--dtype", "float32")
FLAGS += ("--kv-cache-memory-bytes", "300M")


@contextmanager
def fleet(size, **options):
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        cluster.workers = [cluster.worker(*FLAGS, **options) for _ in range(size)]
        cluster.wait_for_workers(cluster.front, size)
        yield cluster


@pytest.fixture(scope="module")
def cluster():
    with fleet(3) as cluster:
        yield cluster


@pytest.fixture
def doomed():
    with fleet(3) as cluster:
        yield cluster


def ask(front, prompt, **options):
    """The worker that took the prompt, and how many of its tokens that worker had cached."""

    def totals():
        return {worker["id"]: worker["prompt_tokens"] for worker in front.workers()}

    before = totals()
    usage = answer(front, COMPLETIONS, model="m", prompt=prompt, max_tokens=2, **options)["usage"]
    (worker,) = wait_for(lambda: [key for key, total in totals().items() if total > before[key]], "a report")
    return worker, usage["prompt_tokens_details"]["cached_tokens"]


def test_the_worker_that_holds_the_prefix_is_chosen(cluster):
    """Chance would pass once in 500,000 runs. The prefixes are cached after an outage of NATS."""
    cluster.nats.popen.kill()
    cluster.nats.popen.wait()
    answer(cluster.front, COMPLETIONS, model="m", prompt=[50] * PREFIX_TOKENS, max_tokens=2)
    cluster.start_nats()
    wait_for(lambda: all("NATS is back" in each.log for each in (cluster.front, *cluster.workers)), "NATS")
    time.sleep(5)  # Dynamo's own client comes back later than ours, and nothing shows when.
    prefixes = [[1000 * topic + offset for offset in range(PREFIX_TOKENS)] for topic in range(1, 5)]
    holders = [ask(cluster.front, prefix)[0] for prefix in prefixes]
    for turn in range(3):
        for prefix, holder in zip(prefixes, holders, strict=True):
            worker, cached = ask(cluster.front, [*prefix, 100 + turn])
            assert worker == holder
            assert cached > PREFIX_TOKENS / 2
    assert ask(cluster.front, prefixes[0], cache_salt="another tenant")[1] == 0


def test_a_plain_lane_honours_logit_bias_and_min_p(cluster):
    def text(**options):
        return answer(cluster.front, COMPLETIONS, model="m", prompt="The sea", max_tokens=4, **options)[
            "choices"
        ][0]["text"]

    assert text(temperature=0, logit_bias={"260": 100}) == " the" * 4
    assert text(temperature=2, min_p=1) == text(temperature=0)


def test_a_plain_lane_reports_one_token_a_step(cluster):
    body = answer(
        cluster.front, COMPLETIONS, model="m", prompt="hi", min_tokens=16, speculation={"report": True}
    )
    assert (body["speculation"]["method"], body["speculation"]["steps"], body["speculation"]["drafted"]) == (
        None,
        15,
        0,
    )


def descendants(worker):
    return psutil.Process(worker.popen.pid).children(recursive=True)


@pytest.mark.thorough
def test_streams_outlive_a_killed_worker_and_a_dead_engine_core(doomed):
    killed, broken, _ = doomed.workers

    @cache
    def undisturbed(prompt, tokens):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return answer(doomed.front, COMPLETIONS, model="m", **body)["choices"][0]["text"]

    for number, tokens in itertools.product(range(2), (4, 32)):
        undisturbed(tuple(Traffic.prompt(number)), tokens)

    def wait_until_busy(worker):
        wait_for(
            lambda: {each["id"]: each["running"] for each in doomed.front.workers()}[worker.worker_id] > 1,
            "work",
        )

    with Traffic(
        doomed.front.url, tokens=32, prompts=2, expect=lambda p, n: undisturbed(tuple(p), n)
    ) as load:
        wait_until_busy(killed)
        orphans = descendants(killed)
        killed.popen.kill()
        wait_until_gone(orphans)
        wait_until_busy(broken)
        for child in descendants(broken):
            child.kill()
        assert broken.popen.wait(60) == 1
        load.wait_for_new_answers(2)
    assert not load.failures()
    assert "engine core has died" in broken.log


def test_a_worker_that_is_killed_while_loading_leaves_nothing():
    with Cluster() as cluster:
        worker = cluster.worker(*FLAGS, cold=True)
        wait_for(
            lambda: any("spawn_main" in str(each.cmdline()) for each in descendants(worker)), "the core", 300
        )
        orphans = descendants(worker)
        worker.popen.kill()
        wait_until_gone(orphans)


def test_a_cold_worker_compiles_nothing_and_finishes_its_requests_on_ctrl_c(tmp_path):
    body = {"model": "m", "prompt": "Once", "max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with fleet(1, cold=True, env=env) as cluster, ThreadPoolExecutor() as pool:
        (worker,) = cluster.workers
        family = descendants(worker)
        pending = pool.submit(answer, cluster.front, COMPLETIONS, **body)
        wait_for(lambda: cluster.front.workers()[0]["running"], "the request")
        for process in (worker.popen, *family):  # As a terminal does.
            process.send_signal(signal.SIGINT)
        assert pending.result()["usage"]["completion_tokens"] == 60
        assert worker.popen.wait(60) == 0
        wait_until_gone(family)
    assert not list(tmp_path.rglob("*.so"))
