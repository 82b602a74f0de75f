"""Canaries by name, and workers that differ from the lane that they join. On real NATS and etcd."""

import itertools
import json
import socket

import pytest

from draftlane import __version__
from tests.support.api import COMPLETIONS, post
from tests.support.processes import Cluster, draftlane, http, wait_for

PROMPT = list(range(100, 150))


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        yield cluster


def train(folder, weights):
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(weights)
    return ("--speculate", f"eagle3:{folder}", "--sim-step-ms", "0")


def lanes(cluster, model):
    return {lane["lane"]: lane for lane in cluster.front.lanes() if lane["model"] == model}


def test_a_retrained_drafter_is_a_canary_only_in_a_named_lane(cluster, tmp_path):
    (stable,) = cluster.simulated("a", 1, *train(tmp_path, b"old"))
    (stable_name,) = lanes(cluster, "a")
    retrained = (*train(tmp_path, b"new"), "--weight", "5%")

    (joiner,) = cluster.simulated("a", 1, *retrained)
    assert "--weight 5% is ignored" in joiner.log
    assert "differs from those that run in lane" in joiner.log
    assert "drafter files: " in joiner.log

    (canary,) = cluster.simulated("a", 1, *retrained, "--lane", "canary")
    assert "differs" not in stable.log + canary.log
    assert "ignored" not in canary.log
    found = lanes(cluster, "a")
    assert {name: (lane["weight"], len(lane["workers"])) for name, lane in found.items()} == {
        stable_name: (None, 2),
        "canary": (0.05, 1),
    }
    request = {"model": "a", "prompt": PROMPT, "max_tokens": 2}
    headers = post(cluster.front, COMPLETIONS, **request, speculation={"lane": "canary"})[1]
    assert headers["x-draftlane-lane"] == "canary"

    (worker,) = found["canary"]["workers"]
    assert (worker["host"], worker["engine_version"]) == (socket.gethostname(), __version__)
    printed = draftlane("status", "--url", cluster.front.url).stdout
    assert worker["host"] in printed
    assert f"sim {worker['engine_version']}" in printed

    flags = ("--engine", "sim", "--served-model-name", "a", *retrained, "--lane", "canary")
    stranger = cluster.worker(*flags, "--max-model-len", "512")
    assert stranger.popen.wait(60) == 1
    assert "context_length: 512 here, 8192 in the lane" in stranger.log

    drain = {"model": "a", "lane": "canary", "weight": 0}
    assert http("PATCH", f"{cluster.front.url}/draftlane/policy", drain)[0] == 200
    wait_for(lambda: lanes(cluster, "a")["canary"]["weight"] == 0, "the drain")
    assert [each.stop() for each in (stable, joiner, canary)] == [0, 0, 0]


def test_a_canary_that_has_left_can_be_judged_and_its_policy_changed(cluster):
    def run(*words, front=cluster.front):
        return draftlane(*words, "--url", front.url)

    def policy(*words, front):
        (lane,) = json.loads(run("policy", "left", *words, "--json", front=front).stdout)["lanes"]
        return lane["lane"], lane["weight"], lane["ready"]

    flags = ("--lane", "trial", "--weight", "5%", "--depth", "3", "--sim-accepted", "2")
    (worker,) = cluster.simulated("left", 1, *flags)
    assert post(cluster.front, COMPLETIONS, model="left", prompt=PROMPT, max_tokens=31)[0] == 200
    wait_for(lambda: lanes(cluster, "left")["trial"]["speculation"]["steps"] >= 10, "its report")
    assert worker.stop() == 0
    wait_for(lambda: not lanes(cluster, "left"), "the lane to go")

    (printed,) = [each for each in run("status", "--since", "1h").stdout.split("\n\n") if "trial" in each]
    for figure in ("3.00 tokens a step", "ms to the first token", "Speedup: ", "No worker is reporting"):
        assert figure in printed
    for wrong, fix in (("60", "write 90s"), ("2d", "24 hours")):
        refused = run("status", "--since", wrong)
        assert (refused.returncode, fix in refused.stderr) == (2, True)

    newcomer = cluster.frontend()  # It knows the lane only from etcd.
    assert policy(front=newcomer) == ("trial", 0.05, False)
    assert policy("--lane", "trial", "--weight", "0", front=newcomer) == ("trial", 0, False)
    assert "trial of left" in run("policy", "left", "--lane", "trail", "--weight", "1").stderr
    assert newcomer.stop() == 0
    (worker,) = cluster.simulated("left", 1, *flags)
    assert lanes(cluster, "left")["trial"]["weight"] == 0
    assert worker.stop() == 0


def test_kv_never_passes_between_drafters_of_one_name_and_other_contents(cluster, tmp_path):
    def transferred():
        body = {"model": "b", "prompt": [next(unique), *PROMPT], "speculation": {"report": True}}
        status, _, reply = post(cluster.front, COMPLETIONS, **body, max_tokens=1)
        assert status == 200, reply
        return reply["speculation"]["transferred_prompt_tokens"]

    def paired():
        return [each["lanes"] for each in cluster.front.prefill_workers()]

    def decode(weights):
        return cluster.simulated("b", 1, *train(tmp_path, weights), "--role", "decode", "--lane", "split")[0]

    unique = itertools.count()
    old = decode(b"old")
    prefill = cluster.prefill("b", *train(tmp_path, b"old"))
    wait_for(transferred, "KV from the same drafter")

    # The prefill worker stays for the old one. The new one gets its hand-offs too, and declines them.
    new = decode(b"new")
    wait_for(lambda: transferred() == 0, "a request on the new worker")
    wait_for(transferred, "a request on the old worker")
    assert paired() == [["split"]]

    assert old.stop() == 0
    wait_for(lambda: paired() == [[]], "the prefill worker to leave")
    assert "Not pairing with lane split. drafter_digest: " in prefill.log
    assert transferred() == 0

    assert new.stop() == 0
    decode(b"old")
    wait_for(transferred, "the prefill worker to return")
