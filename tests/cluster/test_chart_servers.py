"""The credentials that the chart makes, on a real NATS and etcd that are started as the chart says."""

import asyncio
import base64
import json
import os
import shutil
import subprocess
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from draftlane.cluster.bus import connect_nats
from draftlane.cluster.etcd import Etcd
from draftlane.cluster.settings import Login, Servers
from draftlane.errors import DraftlaneError
from tests.support.api import COMPLETIONS, post
from tests.support.processes import Cluster, free_port, http
from tests.unit.test_helm_chart import CHART, container, environment, render

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="dev/install_test_tools.sh fetches helm")


def variables(objects, server):
    return {name: base64.b64decode(data).decode() for name, data in objects["Secret", server]["data"].items()}


def test_the_included_servers_take_the_charts_credentials_and_no_others(tmp_path, monkeypatch):
    objects = render()
    for name, text in variables(objects, "etcd").items():
        (tmp_path / name).write_text(text)
    (tmp_path / "nats.conf").write_text(objects["ConfigMap", "nats"]["data"]["nats.conf"])
    (etcd,) = objects["StatefulSet", "etcd"]["spec"]["template"]["spec"]["containers"]
    flags = [
        flag.replace("/credentials", str(tmp_path))
        for flag in etcd["command"]
        if "cert" in flag or "-file" in flag
    ]
    probe, token = etcd["readinessProbe"]["httpGet"], "1" + variables(objects, "nats")["NATS_AUTH_TOKEN"]
    assert f"--listen-metrics-urls=http://0.0.0.0:{probe['port']}" in etcd["command"]
    health = f"http://127.0.0.1:{free_port()}"
    quoted = environment(container(objects, "nats"))["QUOTED_TOKEN"].replace("$(NATS_AUTH_TOKEN)", token)
    monkeypatch.setenv("QUOTED_TOKEN", quoted)

    cluster = Cluster(*flags, f"--listen-metrics-urls={health}", **variables(objects, "etcd"))
    cluster.env["ETCD_ENDPOINTS"] = f"https://127.0.0.1:{cluster.etcd_port}"
    with cluster:
        cluster.nats.stop()
        cluster.start_nats("--config", tmp_path / "nats.conf")
        cluster.env["NATS_AUTH_TOKEN"] = token
        front = cluster.front = cluster.frontend()
        cluster.simulated("m", 1)
        assert post(front, COMPLETIONS, model="m", prompt="hi", max_tokens=2)[0] == 200
        assert http("GET", health + probe["path"])[0] == 200

        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        servers, theirs = Servers.from_environment(), variables(render(), "etcd")
        stranger = replace(
            servers.etcd_tls, certificate=theirs["ETCD_AUTH_CLIENT_CERT"], key=theirs["ETCD_AUTH_CLIENT_KEY"]
        )
        offers = (servers.etcd_tls, stranger, None)
        assert [asyncio.run(Etcd(servers.etcd, Login(), tls).answers()) for tls in offers] == [
            True,
            False,
            False,
        ]

        async def connect_without_token():
            async with connect_nats(replace(servers, nats_login=Login())):
                pass

        with pytest.raises(DraftlaneError, match="refuses us"):
            asyncio.run(connect_without_token())


def test_an_upgrade_keeps_the_credentials_that_the_cluster_has(tmp_path):
    """Helm asks a stand-in for the API server, which has the Secrets of an earlier install."""
    installed = {name: each for (kind, name), each in render().items() if kind == "Secret"}
    chart = shutil.copytree(CHART, tmp_path / "chart")
    for template in (chart / "templates").glob("*.yaml"):
        if template.stem != "credentials":  # The stand-in knows no other kind.
            template.unlink()
    secrets = {"name": "secrets", "kind": "Secret", "namespaced": True, "verbs": ["get"]}
    pages = {
        "/version": {"major": "1", "minor": "33", "gitVersion": "v1.33.0"},
        "/api": {"kind": "APIVersions", "versions": ["v1"]},
        "/apis": {"kind": "APIGroupList", "groups": []},
        "/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": [secrets]},
        **{
            f"/api/v1/namespaces/default/secrets/r-draftlane-{name}": each for name, each in installed.items()
        },
    }

    class ApiServer(BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path.partition("?")[0])
            self.send_response(200 if page else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(page or {}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), ApiServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ["helm", "template", "r", chart, "--dry-run=server", "--disable-openapi-validation"]
        command += [f"--kube-apiserver=http://127.0.0.1:{server.server_port}", f"--kubeconfig={os.devnull}"]
        env = os.environ | {"HOME": str(tmp_path)}
        result = subprocess.run(
            [*command, "--take-ownership"], capture_output=True, text=True, timeout=120, env=env
        )
        server.shutdown()
    assert result.returncode == 0, result.stderr
    kept = {each["metadata"]["name"]: each["data"] for each in yaml.safe_load_all(result.stdout) if each}
    assert kept == {f"r-draftlane-{name}": each["data"] for name, each in installed.items()}
    assert variables(render(), "nats") != variables(render(), "nats")
