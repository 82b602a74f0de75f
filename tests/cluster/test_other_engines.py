"""Upstream Dynamo's workers as lanes, on real NATS and etcd."""

import json
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftlane.engines.tokenizer import tokenizer_folder
from tests.support import images, upstream
from tests.support.api import CHAT, COMPLETIONS, answer, post, unread_request, user
from tests.support.processes import SMALL_MODEL, Cluster, Process, http, wait_for

PROMPT = list(range(1000, 1064))


@pytest.fixture(scope="module")
def cluster():
    with Cluster(DRAFTLANE_STALL_SECONDS="4") as cluster:
        cluster.front = cluster.frontend()
        yield cluster


@pytest.fixture(scope="module")
def front(cluster, scripted):
    front = cluster.front
    wait_for(front.is_ready, "the frontend")
    wait_for(lambda: sum(lane["ready"] for lane in front.lanes() if lane["model"] == "m") == 2, "both lanes")
    return front


def start_mocker(cluster, namespace):
    flags = ("--block-size", 16, "--max-model-len", 4096, "--speedup-ratio", 0.5)
    command = upstream.mocker_command(namespace, tokenizer_folder(SMALL_MODEL), *flags)
    return cluster.enter_context(Process(*command, env=upstream.environment(cluster)))


def start_worker(cluster, name, namespace, *flags, model=SMALL_MODEL):
    flags = ("--engine", "dynamo", "--endpoint", upstream.endpoint(namespace), *flags)
    return cluster.worker("--served-model-name", name, *flags, model=model, cold=True)


def lane_of(cluster, worker):
    """Once the frontend can reach it."""

    def ready():
        lanes = cluster.front.lanes() if cluster.front.is_ready() else ()
        for lane in lanes:
            if lane["ready"] and worker.worker_id in [each["id"] for each in lane["workers"]]:
                return lane
        return worker.assert_alive()

    return wait_for(ready, "the lane", seconds=120)


def stats_of(cluster, worker):
    return next(each for each in cluster.front.workers() if each["id"] == worker.worker_id)


@pytest.fixture(scope="module")
def mocked(cluster):
    """Two pairs in one lane, by their lane's workers."""
    mockers = [start_mocker(cluster, namespace) for namespace in "ab"]
    workers = [start_worker(cluster, "mocked", namespace) for namespace in "ab"]
    for worker in workers:
        lane_of(cluster, worker)
    return dict(zip(workers, mockers, strict=True))


@pytest.fixture(scope="module")
def scripted(cluster, tmp_path_factory):
    log = tmp_path_factory.mktemp("upstream") / "requests.jsonl"
    command = (sys.executable, upstream.__file__, "script", tokenizer_folder(SMALL_MODEL), log)
    cluster.enter_context(Process(*command, env=upstream.environment(cluster)))
    worker = start_worker(cluster, "m", "script", "--lane", "other", "--engine-version", "0.5.21")
    cluster.simulated("m", 1, "--speculate", "off", "--sim-step-ms", "0", "--weight", "0")
    lane_of(cluster, worker)
    worker.last_request = lambda: json.loads(log.read_text().splitlines()[-1])
    return worker


def test_the_mocker_is_a_lane_with_its_cards_limits(cluster, mocked):
    lane = lane_of(cluster, next(iter(mocked)))
    assert (lane["context_length"], lane["method"], len(lane["workers"])) == (4096, None, 2)
    reply = answer(cluster.front, CHAT, model="mocked", messages=user("Hi"), max_tokens=5, n=2)
    assert [choice["finish_reason"] for choice in reply["choices"]] == ["length", "length"]
    assert reply["usage"]["completion_tokens"] == 10
    refusal = post(cluster.front, COMPLETIONS, model="mocked", prompt=[5] * 4097)[2]
    assert refusal["error"]["code"] == "context_length_exceeded"


def test_kv_events_bring_a_prompt_back_to_the_worker_that_has_it(cluster, mocked):
    def cached_tokens(first):
        usage = answer(cluster.front, COMPLETIONS, model="mocked", prompt=[first, *PROMPT], max_tokens=2)[
            "usage"
        ]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)

    # Without events, each prompt would find its worker only half of the time.
    assert [cached_tokens(first) for first in range(12)] == [0] * 12
    assert [cached_tokens(first) for first in range(12)] == [len(PROMPT)] * 12


def test_a_client_that_leaves_ends_its_request(cluster, mocked):
    def running():
        return sum(stats_of(cluster, worker)["running"] for worker in mocked)

    with unread_request(cluster.front, COMPLETIONS, model="mocked", prompt=PROMPT, max_tokens=4000):
        wait_for(running, "the request")
        wait_for(lambda: any(stats_of(cluster, worker)["kv_usage"] for worker in mocked), "its KV")
    wait_for(lambda: not running(), "the abort", seconds=10)


def test_tokens_a_step_are_read_from_the_chunks(cluster, front, scripted):
    request = {"model": "m", "prompt": PROMPT, "max_tokens": 50, "speculation": {"report": True}}
    reply = answer(front, COMPLETIONS, **request, top_k=5, cache_salt="tenant")
    assert reply["choices"][0]["text"] == upstream.ANSWER
    report = reply["speculation"]
    assert (report["steps"], report["drafted"], report["mean_accepted_length"]) == (3, 9, 3)
    sent = scripted.last_request()
    assert (sent["token_ids"], sent["sampling_options"]["top_k"]) == (PROMPT, 5)
    assert sent["routing"]["cache_salt"]

    stopped = answer(front, COMPLETIONS, **request, stop=["ve six"])
    assert stopped["choices"][0]["text"] == "One two three four fi"
    assert (stopped["usage"]["completion_tokens"], stopped["speculation"]["steps"]) == (6, 2)

    lane = lane_of(cluster, scripted)
    assert (lane["method"], lane["context_length"]) == ("eagle3", 508)
    assert [(each["engine"], each["engine_version"]) for each in lane["workers"]] == [("sglang", "0.5.21")]


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("logit_bias", {"logit_bias": {"5": 1}}),
        ("bad_words", {"bad_words": ["x"]}),
        ("allowed_token_ids", {"allowed_token_ids": [5, 6]}),
        ("prediction", {"prediction": {"type": "content", "content": "One"}}),
        ("speculation.enabled", {"speculation": {"enabled": False}}),
        ("seed", {"seed": 1, "speculation": {"enabled": True}}),
        ("thinking_token_budget", {"thinking_token_budget": 0}),
        ("prompt_logprobs", {"prompt_logprobs": 0}),
        ("logprob_token_ids", {"logprobs": True, "logprob_token_ids": [5]}),
        ("repetition_detection", {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}}),
        ("vllm_xargs", {"vllm_xargs": {"a": 1}}),
    ],
)
def test_what_the_engine_cannot_do_goes_elsewhere_or_is_refused_by_name(front, field, body):
    request = {"model": "m", "messages": user("Hi"), "max_tokens": 2, **body}
    status, headers, reply = post(front, CHAT, **request)
    expected = 501 if field == "logprob_token_ids" else 200  # The simulated engine lacks that too.
    assert (status, headers.get("x-draftlane-lane", "")[:5]) == (expected, "plain"), reply

    request["speculation"] = request.get("speculation", {}) | {"lane": "other"}
    status, _, refusal = post(front, CHAT, **request)
    assert (status, refusal["error"]["param"]) == (400, field)


def test_an_image_is_refused_and_not_dropped(front):
    content = [{"type": "image_url", "image_url": {"url": images.data_url(images.picture())}}]
    body = {"model": "m", "messages": user(content), "speculation": {"lane": "other"}}
    status, _, refusal = post(front, CHAT, **body)
    assert (status, "image" in refusal["error"]["message"]) == (400, True)


def test_the_engines_own_refusal_reaches_the_client(front):
    body = {"model": "m", "prompt": PROMPT, "temperature": upstream.REFUSED_TEMPERATURE}
    status, _, refusal = post(front, COMPLETIONS, **body)
    assert (status, refusal["error"]["message"]) == (400, "Too cold.")


def test_a_long_queue_upstream_is_no_freeze_and_a_failure_there_is_not_the_clients(cluster, scripted):
    """The queue is silent for over twice the stall time."""

    def ask(temperature):
        body = {"model": "m", "prompt": PROMPT, "max_tokens": 50, "speculation": {"lane": "other"}}
        return post(cluster.front, COMPLETIONS, **body, temperature=temperature)

    with ThreadPoolExecutor(2) as pool:
        queued, failed = pool.map(ask, (upstream.QUEUED_TEMPERATURE, upstream.FAILING_TEMPERATURE))
    assert (queued[0], failed[0]) == (200, 502), (queued, failed)
    assert queued[2]["choices"][0]["text"] == upstream.ANSWER


def test_policy_sets_its_weight_but_not_its_depth(cluster, scripted):
    def patch(**change):
        return http("PATCH", f"{cluster.front.url}/draftlane/policy", {"lane": "other", **change})

    for change in ({"depth": 0}, {"depth": "auto"}, {"max_depth": 2}):
        status, _, body = patch(**change)
        assert (status, b"sets its own depth" in body) == (400, True)
    assert patch(weight=1)[0] == 200
    wait_for(lambda: lane_of(cluster, scripted)["weight"] == 1, "the weight")


def test_sglangs_ngram_drafter_becomes_a_lane_only_if_all_share_its_memory(cluster, front, tmp_path):
    command = (sys.executable, upstream.__file__, "ngram", tokenizer_folder(SMALL_MODEL), tmp_path / "log")
    with Process(*command, env=upstream.environment(cluster) | {"DRAFTER": "NGRAM"}):
        refused = start_worker(cluster, "shares", "ngram")
        assert (refused.popen.wait(120), "--share-memory all" in refused.log) == (2, True)
        allowed = start_worker(cluster, "shares", "ngram", "--share-memory", "all")
        assert lane_of(cluster, allowed)["method"] == "ngram"
        assert allowed.stop() == 0


def test_a_wrong_endpoint_or_tokenizer_is_named(cluster, scripted, tmp_path):
    folder = shutil.copytree(
        tokenizer_folder(SMALL_MODEL),
        tmp_path / "model",
        ignore=shutil.ignore_patterns("*.safetensors", "onnx"),
    )
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace("<|im_start|>", "<|start|>"))
    workers = {
        r"Nobody serves a model at dyn://typo.*dyn://script\.backend\.generate": start_worker(
            cluster, "x", "typo", "--endpoint-timeout", "0.1"
        ),
        "The tokenizer of .* differs .* serves scripted": start_worker(cluster, "x", "script", model=folder),
    }
    for message, worker in workers.items():
        assert worker.popen.wait(60) == 1
        assert re.search(message, worker.log)
        assert "Traceback" not in worker.log


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, "has stopped or died"),
        pytest.param(signal.SIGTERM, "has stopped or died", marks=pytest.mark.thorough),
        pytest.param(signal.SIGSTOP, "has frozen", marks=pytest.mark.thorough),
    ],
    ids=["killed", "stopped", "frozen"],
)
def test_streams_outlive_an_upstream_worker_and_its_lanes_worker_leaves(cluster, mocked, fault, message):
    def stream(first):
        body = {"model": "mocked", "prompt": [first] * 20, "max_tokens": 200, "ignore_eos": True}
        return answer(cluster.front, COMPLETIONS, **body)["usage"]["completion_tokens"]

    namespace = f"lost{fault}"
    mocker, worker = start_mocker(cluster, namespace), start_worker(cluster, "mocked", namespace)
    lane_of(cluster, worker)
    with ThreadPoolExecutor(12) as pool:
        streams = pool.map(stream, range(12))
        wait_for(lambda: stats_of(cluster, worker)["running"], "a stream on that worker")
        mocker.popen.send_signal(fault)
        assert list(streams) == [200] * 12
    assert worker.popen.wait(60) == 1
    assert message in worker.log
    mocker.popen.kill()
    wait_for(lambda: worker.worker_id not in [each["id"] for each in cluster.front.workers()], "it to go")
