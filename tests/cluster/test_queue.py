"""Teams that share a fleet: the queue, their limits, what each may see, and keys that change."""

import json
import os
import signal
import stat
from contextlib import ExitStack

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, post, say, unread_request, user
from tests.support.metrics import Scrape, access_line, bearer
from tests.support.processes import Cluster, draftlane, http, wait_for

KEYS = """
batch: b
chat: c
capped: {keys: [k], max_requests: 2}
metered: {keys: [t], tokens_per_minute: 60}
narrow: {keys: [n], models: [other], record: false}
"""
FLAGS = ("--speculate", "off", "--max-num-seqs", "2", "--sim-step-ms", "5")
ENDLESS = {"model": "m", "prompt": "hi", "max_tokens": 8000, "stream": True}
SHORT = {"model": "m", "prompt": "hi", "max_tokens": 2}


def write_keys(folder, text):
    """As Kubernetes swaps a Secret: the file is a link, through another that is replaced."""
    version = folder / f"v{len(list(folder.iterdir()))}"
    version.mkdir()
    (version / "keys").write_text(text)
    (folder / "next").symlink_to(version)
    (folder / "next").replace(folder / "data")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster() as cluster:
        cluster.secret, cluster.recording = (
            tmp_path_factory.mktemp("secret"),
            tmp_path_factory.mktemp("r") / "r",
        )
        write_keys(cluster.secret, KEYS)
        (cluster.secret / "keys").symlink_to("data/keys")
        flags = ("--api-keys-file", cluster.secret / "keys", "--api-key", "root", "--max-requests", 16)
        cluster.fronts = [cluster.frontend(*flags, "--record", cluster.recording), cluster.frontend(*flags)]
        for model in ("m", "other"):
            cluster.worker("--engine", "sim", "--served-model-name", model, *FLAGS)
        for front in cluster.fronts:
            wait_for(front.is_ready, "the frontend", seconds=300)
            wait_for(lambda front=front: len(models(front, "root")) == 2, "both models")
        yield cluster


@pytest.fixture
def front(cluster):
    for front in cluster.fronts:
        wait_for(
            lambda front=front: not any(load(front, name) != (0, 0) for name in teams(front)), "idleness"
        )
    return cluster.fronts[0]


def status(front, key="root"):
    return json.loads(http("GET", f"{front.url}/draftlane/status", headers=bearer(key))[2])


def teams(front, key="root"):
    return {team["name"]: team for team in status(front, key)["teams"]}


def load(front, name):
    team = teams(front).get(name, {})
    return team.get("running", 0), team.get("waiting", 0)


def models(front, key):
    return [
        each["id"] for each in json.loads(http("GET", f"{front.url}/v1/models", None, bearer(key))[2])["data"]
    ]


def flood(stack, front, key, count, **body):
    return [
        stack.enter_context(unread_request(front, COMPLETIONS, bearer(key), **ENDLESS | body))
        for _ in range(count)
    ]


def test_a_light_team_passes_a_flood_and_only_the_flood_gets_429s(front):
    with ExitStack() as stack:
        flood(stack, front, "b", 16, max_tokens=400)
        wait_for(lambda: sum(load(front, "batch")) == 16, "the flood")
        assert answer(front, COMPLETIONS, headers=bearer("c"), **SHORT | {"model": "other"})["choices"]
        status, headers, _ = post(front, COMPLETIONS, bearer("c"), **SHORT)
        assert (status, load(front, "batch")[1] > 4) == (200, True)
        assert float(access_line(front, headers["x-request-id"])["queue_ms"]) > 0
    assert teams(front)["chat"]["refused"] == 0


def test_the_flood_gives_up_its_newest_requests_to_the_other_teams(front):
    refused = teams(front).get("batch", {}).get("refused", 0)
    with ExitStack() as stack:
        flood(stack, front, "b", 16)
        wait_for(lambda: load(front, "batch") == (3, 13), "the flood")
        for count in range(1, 8):  # More than the reserve holds.
            flood(stack, front, "c", 1)
            wait_for(lambda count=count: teams(front)["batch"]["refused"] == refused + count, "a refusal")
        assert (load(front, "batch"), load(front, "chat")) == ((3, 6), (0, 7))


def test_the_queue_shows_as_the_workers_and_a_new_worker_takes_it_up(cluster, front):
    with ExitStack() as stack:
        flood(stack, front, "b", 16)
        wait_for(lambda: load(cluster.fronts[1], "batch") == (3, 13), "the other frontend to know")
        wait_for(lambda: Scrape(front, "root").sum("vllm:num_requests_waiting") == 14, "the worker's report")
        assert Scrape(front, "root").sum("draftlane_team_waiting_requests", key_name="batch") == 13
        refused, headers, body = post(front, COMPLETIONS, bearer("b"), **SHORT)
        assert (refused, headers["retry-after"], body["error"]["code"]) == (429, "1", "max_requests")
        shown = draftlane("status", "--url", front.url, "--api-key", "root").stdout
        assert ["batch", "3", "13"] in [line.split()[:3] for line in shown.splitlines()]

        joined = cluster.worker("--engine", "sim", "--served-model-name", "m", *FLAGS)
        running = lambda: Scrape(front, "root").values("vllm:num_requests_running", model_name="m")  # noqa: E731
        wait_for(lambda: running() == [2, 2], "both workers to be full", seconds=120)
    assert joined.stop() == 0


def test_max_requests_holds_across_frontends(cluster, front):
    other = cluster.fronts[1]
    with ExitStack() as stack:
        flood(stack, front, "k", 2)
        wait_for(lambda: sum(load(other, "capped")) == 2, "the other frontend to know")
        refused, _, body = post(other, COMPLETIONS, bearer("k"), **SHORT)
        assert (refused, "`max_requests`" in body["error"]["message"]) == (429, True)
    assert (
        Scrape(other, "k").sum("draftlane_refused_requests_total", key_name="capped", limit="max_requests")
        == 1
    )


def test_tokens_per_minute_holds_across_frontends(cluster, front):
    other = cluster.fronts[1]
    answer(front, COMPLETIONS, headers=bearer("t"), model="m", prompt=[5] * 1000, max_tokens=2)
    wait_for(lambda: teams(other).get("metered", {}).get("tokens") == 1002, "the other frontend to know")
    refused, headers, body = post(other, COMPLETIONS, bearer("t"), **SHORT)
    assert (refused, body["error"]["code"]) == (429, "tokens_per_minute")
    assert 800 < int(headers["retry-after"]) <= 942


def test_a_key_has_only_its_models(front):
    assert models(front, "n") == ["other"]
    refused, _, body = post(front, COMPLETIONS, bearer("n"), **SHORT)
    assert (refused, body["error"]["message"].endswith("Served here: other.")) == (404, True)
    assert answer(front, COMPLETIONS, headers=bearer("n"), prompt="hi")["model"] == "other"


def test_a_named_key_sees_nothing_of_another_team(front):
    answer(front, COMPLETIONS, headers=bearer("b"), **SHORT, project_falcon=1)
    answer(front, COMPLETIONS, headers=bearer("c"), **SHORT)
    seen = {key: http("GET", f"{front.url}/metrics", headers=bearer(key))[2] for key in ("b", "c", "root")}
    assert [b"project_falcon" in text for text in seen.values()] == [True, False, True]
    assert b'"batch"' not in seen["c"]
    assert (teams(front, "c").keys(), status(front, "c")["share_memory"]) == ({"chat"}, "user")


def test_the_keys_file_is_read_again_and_a_bad_one_keeps_the_old(cluster, front):
    def accepts(key):
        return http("GET", f"{front.url}/v1/models", headers=bearer(key))[0] == 200

    write_keys(cluster.secret, KEYS + "new: fresh\n")
    wait_for(lambda: accepts("fresh"), "the new key")
    write_keys(cluster.secret, "new: {keys: [fresh], share: half}")
    (alert,) = wait_for(lambda: [each for each in status(front)["alerts"] if "keys" in each], "an alert")
    assert "line 1: `share`" in alert and accepts("fresh") and accepts("b")
    assert Scrape(front, "root").sum("draftlane_file_problem", file="keys") == 1
    write_keys(cluster.secret, KEYS)
    wait_for(lambda: not accepts("fresh"), "the key to go")

    reads = front.log.count("read its keys again")
    os.kill(front.popen.pid, signal.SIGHUP)
    wait_for(lambda: front.log.count("read its keys again") > reads, "SIGHUP to be obeyed")
    assert front.is_ready() and alert not in status(front)["alerts"]


def test_a_recording_is_private_and_holds_no_key_or_user(cluster, front):
    def recorded():
        lines = [line for file in cluster.recording.iterdir() for line in file.read_text().split("\n")[:-1]]
        return {each["id"]: each for each in map(json.loads, lines)}

    body = {"model": "other", "messages": user(say("Hello there")), "temperature": 0.5}
    for name, key, stream in (("left-out", "n", False), ("whole", "c", False), ("streamed", "c", True)):
        answer(front, CHAT, headers=bearer(key) | {"x-request-id": name}, **body, stream=stream, user="ann")
    wait_for(lambda: "streamed" in recorded(), "the last line")
    whole, streamed = recorded()["whole"], recorded()["streamed"]
    assert "left-out" not in recorded()
    assert (whole["request"], whole["key_name"]) == (body | {"stream": False}, "chat")
    assert whole["response"] == streamed["response"] and whole["tenant"] == streamed["tenant"] != ""
    assert whole["response"]["choices"] == [{"text": "Hello there", "finish_reason": "stop"}]
    (file,) = cluster.recording.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cluster.recording, file)] == [0o700, 0o600]
