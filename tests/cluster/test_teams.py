"""Named keys, usage, the access log and vLLM's metrics, on two simulated workers."""

import json
from uuid import uuid4

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, say, unread_request, user
from tests.support.metrics import Scrape, access_line, bearer
from tests.support.processes import Cluster, http, wait_for

ODD_NAME = 'R&D "Zürich" \\ 1'
KEYS = {"search": "sesame-1", ODD_NAME: "sesame-2"}
METRICS_KEY = "sesame-3"
PROMPT = "A confidential question"
REQUESTS = {
    CHAT: {"messages": user(PROMPT), "max_tokens": 10},
    COMPLETIONS: {"prompt": PROMPT, "max_tokens": 10},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 10},
    "/v1/messages": {"messages": user(PROMPT), "max_tokens": 10},
}
DASHBOARD = """
    e2e_request_latency_seconds_bucket time_to_first_token_seconds_bucket time_to_first_token_seconds_sum
    inter_token_latency_seconds_bucket request_time_per_output_token_seconds_bucket
    request_queue_time_seconds_sum request_prefill_time_seconds_sum request_decode_time_seconds_sum
    request_inference_time_seconds_sum request_prompt_tokens_bucket request_generation_tokens_bucket
    request_max_num_generation_tokens_sum request_success_total prompt_tokens_total generation_tokens_total
    num_requests_running num_requests_waiting kv_cache_usage_perc num_preemptions_total
    prefix_cache_queries_total prefix_cache_hits_total prompt_tokens_by_source_total
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        flags = ("--engine", "sim", "--served-model-name", "m", "--depth", "2", "--sim-accepted", "2")
        cluster.pair = [cluster.worker(*flags) for _ in range(2)]
        yield cluster


@pytest.fixture(scope="module")
def front(cluster, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.json"
    keys.write_text(json.dumps(KEYS))
    front = cluster.frontend("--api-keys-file", keys, "--metrics-key", METRICS_KEY)
    wait_for(front.is_ready, "the frontend", seconds=300)
    wait_for(lambda: len(Scrape(front, METRICS_KEY).values("vllm:num_requests_running")) == 2, "both workers")
    return front


def ask(front, path, name="search", **fields):
    """The answer's bytes, and its line in the access log."""
    request_id = uuid4().hex
    headers = bearer(KEYS[name]) | {"x-request-id": request_id}
    status, headers, body = http(
        "POST", front.url + path, {"model": "m", **REQUESTS[path], **fields}, headers
    )
    assert (status, headers["x-request-id"]) == (200, request_id), body
    return body, access_line(front, request_id)


def usage(front, name):
    scrape = Scrape(front, METRICS_KEY)
    return [
        scrape.sum(f"draftlane_usage_{what}_total", key_name=name, model_name="m")
        for what in ("requests", "prompt_tokens", "completion_tokens")
    ]


@pytest.mark.parametrize("path", REQUESTS)
def test_a_request_is_logged_and_counted_under_its_name(cluster, front, path):
    before, others = usage(front, ODD_NAME), usage(front, "search")
    whole, first = ask(front, path, ODD_NAME)
    streamed, second = ask(front, path, ODD_NAME, stream=True)

    told = json.loads(whole)["usage"]
    prompt_tokens = told.get("prompt_tokens") or told["input_tokens"]
    assert usage(front, ODD_NAME) == [before[0] + 2, before[1] + 2 * prompt_tokens, before[2] + 20]
    assert usage(front, "search") == others
    assert b"trace" not in whole + streamed
    expected = {"key_name": ODD_NAME, "path": path, "status": "200", "model": "m", "completion_tokens": "10"}
    for line in (first, second):
        assert line.items() >= (expected | {"prompt_tokens": str(prompt_tokens)}).items()
        assert line["lane"].startswith("ngram")
        (worker,) = (each for each in cluster.pair if line["request_id"] in each.log)
        assert (line["worker"], line["tokens_per_step"]) == (worker.worker_id, "3.0")
        assert 0 <= float(line["queue_ms"]) <= float(line["total_ms"]) >= float(line["ttft_ms"]) > 0
    for process in (front, *cluster.pair):
        assert "confidential" not in process.log
        assert "sesame" not in process.log


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_a_large_body_is_answered_and_counted_like_a_small_one(front, path, stream):
    """It is parsed and rendered off the main loop."""
    _, small = ask(front, path, stream=stream)
    _, large = ask(front, path, stream=stream, metadata={"user_id": "x" * 2**18})
    for field in ("key_name", "prompt_tokens", "completion_tokens"):
        assert large[field] == small[field]


@pytest.mark.parametrize("stop", [None, "stop here"])
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_chunks_of_plain_text_are_as_vllm_writes_them(front, path, stop):
    """With the usage in every chunk, vLLM writes them all."""
    text = 'A "quote", a \\, a\nline, \x01 and 鱼🐟 stop there, then stop here and go on'
    fields = {"prompt": say(text)} if path == COMPLETIONS else {"messages": user(say(text))}
    fields |= {
        "model": "m",
        "stream": True,
        "max_tokens": 99,
        "stop": stop,
        "headers": bearer(KEYS["search"]),
    }

    def chunks(**options):
        sent = answer(front, path, **fields, stream_options={"include_usage": True, **options})
        assert len({each["id"] for each in sent}) == 1
        return [each["choices"] for each in sent], sent[-1]["usage"]

    plain, usage = chunks()
    assert (plain, usage) == chunks(continuous_usage_stats=True)
    parts = [each.get("text") or each.get("delta", {}).get("content") or "" for (each,) in plain[:-1]]
    assert "".join(parts) == text.split(stop or "never")[0]


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_counts_once_and_each_choice_in_full(front, stream):
    _, line = ask(front, COMPLETIONS, prompt=[[5, 6, 7], [8, 9]], n=2, stream=stream)
    assert (line["prompt_tokens"], line["completion_tokens"]) == ("5", "40")


def test_a_client_that_leaves_is_logged_and_counted(front):
    headers = bearer(KEYS["search"]) | {"x-request-id": (request_id := uuid4().hex)}
    body = {"model": "m", "prompt": [5, 6, 7], "max_tokens": 2000, "stream": True}
    with unread_request(front, COMPLETIONS, headers, **body) as connection:
        connection.recv(1)
        connection.recv(2**16)
    line = access_line(front, request_id)
    assert (line["status"], line["prompt_tokens"]) == ("499", "3")


def test_a_large_request_ends_when_its_client_leaves(front):
    def running():
        return Scrape(front, METRICS_KEY).sum("vllm:num_requests_running")

    body = {"model": "m", "prompt": [5, 6, 7], "max_tokens": 8000, "user": "x" * 2**18}
    wait_for(lambda: not running(), "earlier requests to end")
    with unread_request(front, COMPLETIONS, bearer(KEYS["search"]), **body):
        wait_for(running, "the request to begin")
    wait_for(lambda: not running(), "the request to end")
    assert Scrape(front, METRICS_KEY).sum("vllm:request_generation_tokens_sum") < 8000


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (METRICS_KEY, 403)])
def test_a_refusal_gets_an_id_and_a_line(front, key, status):
    refused, headers, _ = http("POST", front.url + CHAT, {"model": "m", **REQUESTS[CHAT]}, bearer(key))
    line = access_line(front, headers["x-request-id"])
    assert refused == int(line["status"]) == status
    assert line.keys() == {"request_id", "method", "path", "status", "total_ms"}


def test_the_series_of_vllms_dashboard_add_up_over_workers(front):
    def finished():
        return Scrape(front, METRICS_KEY).sum("vllm:request_generation_tokens_bucket", le="2.0")

    before = finished()
    for _ in range(6):
        ask(front, COMPLETIONS, max_tokens=2)
    wait_for(lambda: finished() == before + 6, "the workers' reports")

    scrape = Scrape(front, METRICS_KEY)
    for name in DASHBOARD:
        samples = [each for each in scrape.samples if each.name == f"vllm:{name}"]
        assert len({each.labels["worker"] for each in samples if each.labels["model_name"] == "m"}) == 2, name
    whole = sum(scrape.sum("vllm:request_success_total", finished_reason=why) for why in ("stop", "length"))
    assert whole == scrape.sum("vllm:e2e_request_latency_seconds_count")
    assert scrape.sum("http_requests_total", handler=COMPLETIONS, status="2xx") >= 6
    names = [family.name for family in scrape.families]
    assert len(names) == len(set(names))
