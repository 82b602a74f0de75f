"""Two real vLLM workers in one plain lane, on real NATS and etcd."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.api import COMPLETIONS, answer
from tests.support.processes import Cluster, wait_for

PREFIX_TOKENS = 400


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        flags = ("--served-model-name", "m", "--speculate", "off", "--max-model-len", "1024")
        cluster.pair = [cluster.worker(*flags, env={"OMP_NUM_THREADS": "1"}) for _ in range(2)]
        cluster.wait_for_workers(cluster.front, 2)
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
    """Chance would pass once in 4,096 runs."""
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


def test_a_worker_exits_when_its_engine_dies_and_finishes_its_requests_on_ctrl_c(cluster):
    broken, healthy = cluster.pair
    for child in psutil.Process(broken.popen.pid).children():
        child.kill()
    assert broken.popen.wait(60) == 1
    assert "engine core has died" in broken.log
    family = psutil.Process(healthy.popen.pid).children(recursive=True)
    with ThreadPoolExecutor() as pool:
        body = {"model": "m", "prompt": "Once", "max_tokens": 150, "ignore_eos": True}
        wait_for(lambda: len(cluster.front.workers()) == 1, "the dead worker to be forgotten")
        pending = pool.submit(answer, cluster.front, COMPLETIONS, **body)
        wait_for(lambda: cluster.front.workers()[0]["running"], "the request")
        for process in (healthy.popen, *family):  # As a terminal does.
            process.send_signal(signal.SIGINT)
        assert pending.result()["usage"]["completion_tokens"] == 150
    assert healthy.popen.wait(60) == 0
    wait_for(
        lambda: not any(each.is_running() and each.status() != "zombie" for each in family), "its children"
    )
