"""Frontend, router and simulated workers as separate processes, on real NATS and etcd."""

import asyncio
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aetcd
import nats
import pytest

from draftlane.cluster.messages import PICKS, Pick
from tests.support.api import CHAT, COMPLETIONS, answer, post, user
from tests.support.processes import Cluster, draftlane, free_port, http, wait_for


def sim(name, *flags):
    return ("--engine", "sim", "--served-model-name", name, *flags)


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front, cluster.lane_router = cluster.frontend(), cluster.router()
        cluster.worker(*sim("a", "--speculate", "ngram", "--max-depth", "8", "--max-model-len", "200"))
        cluster.worker(*sim("a", "--speculate", "off"))
        proxy = f"http://127.0.0.1:{free_port()}"  # Nothing listens there, and nothing local may use it.
        cluster.proxied = {"http_proxy": proxy}
        cluster.worker(*sim("b", "--speculate", "ngram", "--weight", "5%"), env=cluster.proxied)
        cluster.wait_for_workers(cluster.front, 3)
        yield cluster


@pytest.fixture
def empty():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        yield cluster


def method_for(server, **body):
    status, headers, _ = post(server, CHAT, **{"model": "a", "messages": user("hi"), "max_tokens": 4} | body)
    assert status == 200
    return headers["x-draftlane-lane"].split("-")[0]


def test_one_frontend_serves_several_models(cluster):
    models = json.loads(http("GET", f"{cluster.front.url}/v1/models")[2])["data"]
    assert [model["id"] for model in models] == ["a", "b"]
    assert answer(cluster.front, COMPLETIONS, model="b", prompt="hi")["model"] == "b"


@pytest.mark.parametrize(
    ("body", "method"),
    [
        ({"speculation": {"lane": "ngram"}}, "ngram"),
        ({"min_p": 0.05}, "plain"),
        ({"logit_bias": {"5": 1}}, "plain"),
        ({"speculation": {"enabled": False}}, "plain"),
        ({"speculation": {"lane": "plain"}}, "plain"),
        ({"seed": 1}, "plain"),
        ({"messages": user("too long for one lane " * 100)}, "plain"),
        ({"model": "b", "speculation": {"enabled": False}}, "ngram"),
    ],
)
def test_a_request_goes_where_it_can_run(cluster, body, method):
    assert method_for(cluster.front, **body) == method


async def test_policy_is_stored_in_etcd_and_reaches_present_and_future_workers(cluster):
    def policies():
        lane = next(
            lane for lane in cluster.front.lanes() if (lane["model"], lane["method"]) == ("a", "ngram")
        )
        return [worker["policy"] for worker in lane["workers"]]

    url = ("--url", cluster.front.url)
    assert "Several lanes match" in draftlane("policy", "--depth", "2", *url).stderr
    (lane,) = json.loads(draftlane("policy", "a", "--depth", "2", "--max-depth", "5", "--json", *url).stdout)[
        "lanes"
    ]
    wait_for(lambda: policies() == [{"depth": 2, "max_depth": 5}], "the policy")
    async with aetcd.Client("127.0.0.1", cluster.etcd_port) as etcd:
        record = await etcd.get(f"draftlane/policy/a@{lane['lane']}".encode())
    assert json.loads(record.value) == {
        "version": 1,
        "depth": 2,
        "auto": False,
        "max_depth": 5,
        "weight": None,
    }

    late = cluster.worker(
        *sim("a", "--speculate", "ngram", "--max-depth", "8", "--max-model-len", "200", "--depth", "4")
    )
    wait_for(lambda: policies() == [{"depth": 2, "max_depth": 5}] * 2, "the late worker")
    assert draftlane("policy", "a", "--depth", "auto", *url).returncode == 0
    wait_for(lambda: policies() == [{"depth": None, "max_depth": 5}] * 2, "auto")
    assert late.stop() == 0


def test_a_new_lane_starts_with_its_workers_weight(cluster):
    shown = draftlane("policy", "b", "--json", "--url", cluster.front.url, env=cluster.proxied)
    assert json.loads(shown.stdout)["lanes"][0]["weight"] == cluster.front.lanes()[2]["weight"] == 0.05


def test_a_weight_shares_out_requests_and_zero_drains(cluster):
    def weigh(weight, share):
        assert (
            draftlane(
                "policy", "a", "--lane", "plain", "--weight", weight, "--url", cluster.front.url
            ).returncode
            == 0
        )
        wait_for(lambda: cluster.front.lanes()[1]["weight"] == share, "the weight")
        return Counter(method_for(cluster.front, max_tokens=1) for _ in range(60))

    assert 10 <= weigh("50%", 0.5)["plain"] <= 50  # Chance fails this once in 30 million runs.
    assert weigh("1", 1) == {"plain": 60}
    assert weigh("0", 0) == {"ngram": 60}
    assert method_for(cluster.front, min_p=0.1) == "ngram"  # Without drafts.
    assert method_for(cluster.front, max_tokens=200) == "plain"  # Drained, but nothing else has room for it.
    weigh("auto", None)


def test_long_answers_go_to_the_faster_lane_and_the_reason_shows(cluster):
    def route():
        _, headers, _ = post(cluster.front, CHAT, model="a", messages=user("hi"), max_tokens=60)
        return headers["x-draftlane-route"].split(";")[0], headers["x-draftlane-lane"].split("-")[0]

    for lane in ("plain", "ngram"):
        assert method_for(cluster.front, max_tokens=60, speculation={"lane": lane}) == lane
    routes = Counter(route() for _ in range(12))
    assert routes.most_common(1)[0][0] == ("fastest", "ngram")
    assert "fastest" in draftlane("status", "--url", cluster.front.url).stdout
    assert b'reason="fastest"' in http("GET", f"{cluster.front.url}/metrics")[2]


async def test_the_router_is_obeyed_and_the_edge_decides_without_it(cluster):
    async def send_opt_outs_to_ngram(message):
        lanes = sorted(lane["name"] for lane in json.loads(message.data)["candidates"])
        await message.respond(Pick(lanes=lanes, reason="fastest").encode())

    assert cluster.lane_router.stop() == 0
    assert method_for(cluster.front, seed=1) == "plain"

    contrary = await nats.connect(cluster.env["NATS_SERVER"])
    await contrary.subscribe(PICKS, cb=send_opt_outs_to_ngram)
    await contrary.flush()
    await asyncio.to_thread(
        wait_for, lambda: method_for(cluster.front, seed=1) == "ngram", "the other router's pick"
    )
    await contrary.close()
    cluster.lane_router = cluster.router()
    wait_for(lambda: "Router ready" in cluster.lane_router.log, "a router for the other tests")


def test_health_follows_the_workers_and_a_leaving_worker_finishes_first():
    with Cluster() as cluster, ThreadPoolExecutor() as pool:
        front = cluster.frontend("--request-plane", "nats")
        wait_for(lambda: "listening" in front.log, "the frontend")
        assert http("GET", f"{front.url}/health")[0] == 503
        worker = cluster.worker(*sim("a", "--speculate", "off", "--request-plane", "nats"))
        wait_for(front.is_ready, "health")
        pending = pool.submit(answer, front, COMPLETIONS, model="a", prompt="hi", max_tokens=300)
        wait_for(lambda: front.workers()[0]["running"], "the request")
        assert worker.stop() == 0
        assert pending.result()["usage"]["completion_tokens"] == 300
        assert not front.is_ready()
        assert post(front, COMPLETIONS, model="a", prompt="hi")[0] == 503
        assert front.stop() == 0


def completion_told(chunks):
    usage = chunks[-1]["usage"]
    text = "".join(choice["text"] for each in chunks for choice in each["choices"])
    return text, usage["prompt_tokens"], usage["completion_tokens"]


def response_told(events):
    response = events[-1]["response"]
    assert response["max_output_tokens"] is None
    usage = response["usage"]
    return response["output"][0]["content"][0]["text"], usage["input_tokens"], usage["output_tokens"]


@pytest.mark.parametrize(
    ("path", "body", "told"),
    [
        (
            COMPLETIONS,
            {"prompt": "hi", "max_tokens": None, "stream_options": {"include_usage": True}},
            completion_told,
        ),
        ("/v1/responses", {"input": "hi"}, response_told),
    ],
    ids=["completions", "responses"],
)
def test_an_open_ended_stream_keeps_its_length_and_usage_when_it_moves(empty, path, body, told):
    def workers():
        lanes = [lane for lane in empty.front.lanes() if lane["model"] == "c" and lane["ready"]]
        return [each for lane in lanes for each in lane["workers"]]

    pair = [empty.worker(*sim("c", "--depth", "2", "--max-model-len", "600")) for _ in range(2)]
    wait_for(lambda: empty.front.is_ready() and len(workers()) == 2, "both workers")
    body = {"model": "c", "stream": True, **body}
    undisturbed = answer(empty.front, path, **body)
    wait_for(lambda: not any(each["running"] for each in workers()), "idle workers")
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(answer, empty.front, path, **body)
        (busy,) = wait_for(lambda: [each["id"] for each in workers() if each["running"]], "the request")
        next(worker for worker in pair if busy in worker.log).popen.kill()
        assert told(pending.result()) == told(undisturbed)


def test_an_absent_etcd_is_named(cluster):
    env = cluster.env | {"ETCD_ENDPOINTS": f"http://127.0.0.1:{free_port()}"}
    result = draftlane("frontend", "--http-port", "0", env=env)
    assert (result.returncode, "ETCD_ENDPOINTS" in result.stderr) == (1, True)
