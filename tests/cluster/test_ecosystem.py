"""Other people's tools against a real cluster: Prometheus with our queries, and upstream's frontend."""

import json
import re
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.api import CHAT, answer, say, user
from tests.support.processes import Cluster, Process, free_port, http, wait_for
from tests.support.traffic import Traffic

FOLDER = Path(__file__).parents[2] / "dev/observability"
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        cluster.simulated("m", 1, "--sim-step-ms", "20", "--shared-namespace", "shared")
        yield cluster


def get(url):
    """The JSON, or None while nothing serves it."""
    try:
        status, _, body = http("GET", url)
    except OSError:
        return None
    return json.loads(body) if status == 200 else None


@pytest.fixture(scope="module")
def prometheus(cluster, tmp_path_factory):
    """With the shipped configuration, but for the address and the pace."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = (FOLDER / "prometheus.yml").read_text().replace("http://", "").replace(": 5s", ": 1s")
    (folder / "prometheus.yml").write_text(
        config.replace("127.0.0.1:8000", cluster.front.url.removeprefix("http://"))
    )
    (folder / "alerts.yml").write_bytes((FOLDER / "alerts.yml").read_bytes())
    flags = (
        f"--config.file={folder}/prometheus.yml",
        f"--storage.tsdb.path={folder}",
        f"--web.listen-address={address}",
    )
    with Process("prometheus", *flags) as server, Traffic(cluster.front.url, streams=2):
        wait_for(lambda: server.assert_alive() or get(f"http://{address}/api/v1/rules"), "Prometheus")
        yield f"http://{address}/api/v1"


def values(prometheus, query):
    status, _, body = http("GET", f"{prometheus}/query?{urlencode({'query': query})}")
    assert status == 200, body
    return [
        float(each["value"][1]) for each in json.loads(body)["data"]["result"] if each["value"][1] != "NaN"
    ]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_every_query_of_the_dashboard_has_data(prometheus, panel):
    for target in panel["targets"]:
        query = target["expr"].replace("$__rate_interval", "1m")
        found = wait_for(lambda query=query: values(prometheus, query), query)
        assert min(found) >= 0
    if panel["title"] == "Tokens per step":  # The simulated drafter is right seven times in ten.
        assert 1.5 < found[0] < 1 / (1 - 0.7) + 0.5


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_every_alert_watches_real_data_and_is_quiet_on_a_healthy_fleet(prometheus, rule):
    watched = re.fullmatch(r"(.+) (==|>) [\d.]+", rule["expr"])[1]
    wait_for(lambda: values(prometheus, watched), watched)
    assert values(prometheus, rule["expr"]) == []
    assert rule["alert"] in str(get(f"{prometheus}/rules"))


def test_upstreams_frontend_serves_our_workers(cluster):
    port = free_port()
    env = cluster.env | {"PYTHONPATH": f"{sys.prefix}/upstream", "DYN_EVENT_PLANE": "nats"}
    env |= dict.fromkeys(("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST"), "127.0.0.1")
    flags = ("--namespace", "shared", "--http-host", "127.0.0.1", "--http-port", port)
    with Process(sys.executable, "-m", "dynamo.frontend", *flags, env=env) as upstream:
        upstream.url = f"http://127.0.0.1:{port}"
        wait_for(
            lambda: upstream.assert_alive() or (get(f"{upstream.url}/v1/models") or {}).get("data"),
            "the model",
        )
        body = {"model": "m", "messages": user(say("Hello there.")), "max_tokens": 20}
        reply = answer(upstream, CHAT, headers={"Content-Type": "application/json"}, **body)
    assert reply["choices"][0]["message"]["content"] == "Hello there."
