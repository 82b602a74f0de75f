"""A cluster of this checkout takes up the release's policy, and answers its clients."""

import asyncio
import json
import re

import nats
import pytest

from draftlane import __version__
from tests.release import DATA, launches, lost, observe, released
from tests.support.processes import http, wait_for


@pytest.fixture(scope="module")
def fleet():
    with observe.fleet(released("policy.json")) as fleet:
        yield fleet


def test_a_launch_keeps_its_lanes_name(fleet):
    assert observe.lane_names(fleet.front) == released("lanes.txt")


def test_stored_policy_is_obeyed_and_written_as_it_was(fleet):
    (lane,) = (lane for lane in fleet.front.lanes() if lane["model"] == "ngram")
    assert lane["weight"] == 0.4
    assert lane["workers"][0]["policy"] == {"depth": 3, "max_depth": 5}

    observe.output_of("policy", *launches.POLICY, "--url", fleet.front.url)
    for key, record in released("policy.json").items():
        assert record.items() <= observe.stored_policy(fleet)[key].items()


def test_answers_keep_their_fields_headers_and_statuses(fleet):
    """But for the refusal of an unknown field, which is now ignored as in vLLM."""
    kept = {line for line in released("api.txt") if not line.startswith("chat unknown field ")}
    assert lost(kept, observe.api(fleet.front)) == []


def test_metrics_keep_their_names_and_labels(fleet):
    assert lost(released("metrics.txt"), observe.metrics(fleet.front)) == []


def test_status_has_the_version_of_each_component(fleet):
    def components():
        return json.loads(observe.output_of("status", "--url", fleet.front.url, "--json"))["components"]

    wait_for(lambda: len(components()) == 2, "the frontend and the router")
    assert [(each["role"], each["version"]) for each in components()] == [
        ("frontend", __version__),
        ("router", __version__),
    ]
    workers = [*fleet.front.workers(), *fleet.front.prefill_workers()]
    assert {worker["version"] for worker in workers} == {__version__}
    assert re.search(
        f"^router .* {__version__}$", observe.output_of("status", "--url", fleet.front.url), re.M
    )


async def test_a_worker_of_an_earlier_release_gets_an_alert_and_no_requests(fleet):
    report = {"worker": "old", "engine": "sim", "lane": {"model": "old", "name": "a", "context_length": 9}}
    async with await nats.connect(fleet.env["NATS_SERVER"]) as bus, asyncio.timeout(60):
        status = {"alerts": []}
        while not any("0.2.0 or earlier" in alert for alert in status["alerts"]):
            await bus.publish("draftlane.reports.draftlane-0", json.dumps(report).encode())
            await bus.flush()
            status = json.loads(http("GET", f"{fleet.front.url}/draftlane/status")[2])
    assert "old" not in [lane["model"] for lane in status["lanes"]]


def test_tune_keeps_its_fields_and_columns(tmp_path):
    assert lost(released("tune.txt"), observe.tune(tmp_path)) == []
    old, new = ((folder / "sweep.csv").read_text().splitlines()[0] for folder in (DATA, tmp_path))
    assert new.startswith(old)
