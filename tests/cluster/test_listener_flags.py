"""The flags of `vllm serve` that concern the listener, on a server that was started from a config file."""

import json
import ssl
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from tests.support.api import CHAT, user
from tests.support.launch_lines import write_certificate
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Process, free_port, wait_for

ORIGIN = "https://chat.example"
CONFIG = f"""\
model: {SMALL_MODEL}
served_model_name: [m, gpt-4o]
port: PORT
api-key: [first, second]
root-path: /llm
allowed-origins: [{ORIGIN}]
allow-credentials: true
ssl-certfile: FOLDER/certificate.pem
ssl-keyfile: FOLDER/key.pem
ssl-ca-certs: FOLDER/certificate.pem
ssl-cert-reqs: 2
middleware: tests.support.launch_lines.stamp
disable-access-log-for-endpoints: /v1/models
engine: sim
"""
KEY = {"authorization": "Bearer second"}
BODY = {"model": "gpt-4o", "messages": user("Hi"), "max_tokens": 2, "stream": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("listener"), free_port()
    write_certificate(folder)
    (folder / "serve.yaml").write_text(CONFIG.replace("PORT", str(port)).replace("FOLDER", str(folder)))
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    with Process(*DRAFTLANE, "serve", "--config", folder / "serve.yaml", env=env) as server:
        server.folder, server.port = folder, port
        wait_for(lambda: server.assert_alive() or "Ready" in server.log, "the server")
        yield server


def call(server, method, path, body=None, headers=KEY, has_certificate=True):
    context = ssl.create_default_context(cafile=server.folder / "certificate.pem")
    if has_certificate:
        context.load_cert_chain(server.folder / "certificate.pem", server.folder / "key.pem")
    connection = HTTPSConnection("127.0.0.1", server.port, context=context)
    try:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()
    finally:
        connection.close()


def test_without_a_host_it_says_that_it_stays_on_loopback(server):
    assert "Only this machine can connect" in server.log
    assert f"https://localhost:{server.port}" in server.log


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_route_answers_with_the_prefix_or_without_and_asks_for_a_key(server, prefix):
    status, headers, stream = call(server, "POST", prefix + CHAT, BODY)
    assert (status, headers["x-stamp"]) == (200, "1") and stream.endswith(b"data: [DONE]\n\n")
    assert call(server, "POST", prefix + CHAT, BODY, headers={})[0] == 401


def test_only_an_allowed_origin_passes_the_preflight(server):
    def preflight(origin):
        asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return call(server, "OPTIONS", CHAT, headers={"origin": origin, **asks})[0]

    assert (preflight(ORIGIN), preflight("https://other.example")) == (200, 400)
    headers = call(server, "POST", CHAT, BODY, KEY | {"origin": ORIGIN})[1]
    assert headers["access-control-allow-origin"] == ORIGIN
    assert headers["access-control-allow-credentials"] == "true"


def test_a_client_without_a_certificate_is_turned_away(server):
    with pytest.raises(OSError):
        call(server, "GET", "/health", has_certificate=False)


def test_an_endpoint_can_be_left_out_of_the_access_log(server):
    call(server, "GET", "/v1/models", headers=KEY | {"x-request-id": "unlogged"})
    call(server, "GET", "/v1/models/m", headers=KEY | {"x-request-id": "noted"})
    wait_for(lambda: "request_id=noted" in server.log, "the access log")
    assert "unlogged" not in server.log
