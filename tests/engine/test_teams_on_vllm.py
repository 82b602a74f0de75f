"""Each key name has its own prefix cache and n-gram memory in a real engine."""

from uuid import uuid4

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, user
from tests.support.checkpoints import write_pair
from tests.support.metrics import Scrape, access_line, bearer
from tests.support.processes import Cluster, http, wait_for

FLAGS = ("--served-model-name", "m", "--dtype", "float32", "--max-model-len", "1024")
FLAGS += ("--kv-cache-memory-bytes", "400M", "--speculate", "ngram", "--depth", "4")
REQUESTS = {
    CHAT: lambda text: {"messages": user(text), "max_tokens": 2},
    COMPLETIONS: lambda text: {"prompt": text, "max_tokens": 2},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 2},
    "/v1/messages": lambda text: {"messages": user(text), "max_tokens": 2},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    with Cluster(DRAFTLANE_STALL_SECONDS="60") as cluster:
        cluster.keys = folder / "keys.yaml"
        cluster.keys.write_text("search: [s, rotated]\nads: a\n")
        cluster.worker(*FLAGS, model=write_pair("ngram", folder).target)
        yield cluster


@pytest.fixture(scope="module")
def front(cluster):
    front = cluster.frontend("--api-keys-file", cluster.keys, "--api-key", "nameless")
    wait_for(front.is_ready, "the worker", seconds=600)
    return front


@pytest.mark.parametrize("path", REQUESTS)
def test_a_prompt_is_cached_only_for_its_name(front, path):
    body = {"model": "m", **REQUESTS[path]("".join(uuid4().hex for _ in range(10)))}

    def is_cached(key):
        request_id = uuid4().hex
        status, _, text = http("POST", front.url + path, body, bearer(key) | {"x-request-id": request_id})
        assert status == 200, text
        return access_line(front, request_id)["cached_tokens"] != "0"

    keys = ("s", "a", "nameless", "rotated", "a")
    assert [is_cached(key) for key in keys] == [False, False, False, True, True]
    wait_for(lambda: Scrape(front, "s").sum("vllm:prefix_cache_hits_total"), "a report")


def test_an_answer_is_remembered_only_for_its_name(front):
    body = {"model": "m", "prompt": "abc", "max_tokens": 60, "ignore_eos": True, "temperature": 0}
    body |= {"frequency_penalty": 2, "cache_salt": uuid4().hex, "speculation": {"report": True}}

    def steps(key):
        return answer(front, COMPLETIONS, headers=bearer(key), **body)["speculation"]["steps"]

    first = steps("s")
    remembered = steps("rotated")
    assert 2 * remembered < min(first, steps("a"), steps("nameless"))
    scrape = Scrape(front, "s")
    assert scrape.values("vllm:num_preemptions_total") == [0]
    assert scrape.sum("vllm:request_queue_time_seconds_sum") > 0
