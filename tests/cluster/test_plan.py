"""`draftlane plan` and `draftlane_desired_workers`, on a split lane of simulated workers."""

import json

import pytest

from tests.support.api import post
from tests.support.processes import Cluster, draftlane, http, wait_for

TARGETS = ("--ttft", "60s", "--tpot", "9000ms")


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        flags = ("--speculate", "ngram", "--lane", "a", "--sim-step-ms", 50)
        cluster.simulated("m", 1, *flags, "--role", "decode")
        cluster.prefill("m", *flags)
        yield cluster


def test_a_lane_is_sized_once_it_has_had_traffic(cluster):
    url = ("--url", cluster.front.url)
    early = draftlane("plan", *url, *TARGETS)
    assert early.returncode == 1 and "too little to go on: 0 answers" in early.stdout
    alone = draftlane("policy", *url, "--ttft", "1s")
    assert alone.returncode == 2 and "Give --ttft and --tpot" in alone.stderr
    assert "is sized for --ttft 60000ms --tpot 9000ms" in draftlane("policy", *url, *TARGETS).stdout

    def desired():
        lines = http("GET", f"{cluster.front.url}/metrics")[2].decode().splitlines()
        return [line for line in lines if line.startswith("draftlane_desired_workers")]

    def after_a_request():
        assert post(cluster.front, "/v1/completions", model="m", prompt="hi", max_tokens=5)[0] == 200
        return desired()

    assert wait_for(after_a_request, "the desired workers", seconds=180) == [
        f'draftlane_desired_workers{{lane="a",model_name="m",role="{role}"}} 1.0'
        for role in ("prefill", "decode")
    ]
    assert "1 prefill + 1 decode" in draftlane("plan", *url, *TARGETS).stdout
    (plan,) = json.loads(draftlane("plan", *url, *TARGETS, "--json").stdout)["lanes"]
    assert (plan["aggregated"]["workers"], plan["splitting_pays"]) == ({"agg": 1}, False)
    (policy,) = json.loads(draftlane("policy", *url, "--reset", "--json").stdout)["lanes"]
    assert policy["ttft_seconds"] is policy["tpot_seconds"] is None


@pytest.mark.parametrize(
    ("flags", "problem"), [(("--ttft", "500"), "write 500ms"), (("--scale", "0"), "scale")]
)
def test_a_wrong_question_is_refused(cluster, flags, problem):
    run = draftlane("plan", "--url", cluster.front.url, *TARGETS, *flags)
    assert run.returncode == 2 and problem in run.stderr
