"""Limits, keys and garbage, against a real frontend."""

import copy
import json
import random
import socket
import ssl
import subprocess
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit
from urllib.request import urlopen

import psutil
import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, post, unread_request, user
from tests.support.processes import (
    SMALL_MODEL,
    Cluster,
    Frontend,
    draftlane,
    http,
    serve,
    wait_for,
)

SIMULATED = ("--engine", "sim", "--served-model-name", "m", "--sim-step-ms", "0", "--sim-token-ms", "0")
MOST_REQUESTS = 6


@pytest.fixture(scope="module")
def server():
    limits = ("--max-requests", MOST_REQUESTS, "--client-timeout", 3, "--max-body-bytes", 2**21)
    with serve(SMALL_MODEL, *SIMULATED, "--tool-call-parser", "hermes", *limits) as server:
        yield server


def in_flight(server):
    metrics = http("GET", f"{server.url}/metrics")[2].decode()
    return float(metrics.partition("\ndraftlane_requests_in_flight ")[2].split()[0])


def raw(server, data):
    """All that the server says before it hangs up."""
    url = urlsplit(server.url)
    with socket.create_connection((url.hostname, url.port), timeout=60) as connection:
        connection.sendall(data)
        return connection.makefile("rb").read()


@pytest.mark.parametrize(
    ("fields", "status", "flag"),
    [
        ({"prompt": "a" * 2**21}, 413, "--max-body-bytes"),
        ({"metadata": json.loads('{"a":' * 70 + "1" + "}" * 70)}, 400, "--max-json-depth"),
        ({"metadata": {"a": [[]] * 300_000}}, 413, "--max-json-items"),
        ({"prompt": "word " * 60_000}, 400, "--max-prompt-bytes"),
        ({"bad_words": ["a" * 40_000]}, 400, "32768 bytes"),
        ({"guided_regex": "a" * 2**19}, 400, "--max-schema-bytes"),
        ({"stop": [str(number) for number in range(33)]}, 400, "32"),
        ({"prediction": {"type": "content", "content": "a" * (2**19 + 1)}}, 400, "--max-prediction-bytes"),
        ({"n": 128, "logprobs": 20, "max_tokens": 160}, 400, "--max-answer-logprobs"),
        ({"n": 129}, 400, "--max-choices"),
        ({"prompt": ["a"] * 65, "n": 2}, 400, "--max-choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named(server, fields, status, flag):
    got, _, body = post(server, COMPLETIONS, **{"model": "m", "prompt": "hi"} | fields)
    assert (got, flag in body["error"]["message"]) == (status, True), body


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("words", [9000, 70_000])
def test_a_prompt_over_the_context_is_refused_in_vllms_words(server, path, words):
    field = {COMPLETIONS: "prompt", "/v1/responses": "input"}.get(path, "messages")
    prompt = user("word " * words) if field == "messages" else "word " * words
    status, _, body = post(server, path, model="m", **{field: prompt})
    assert (status, body["error"]["message"][:44]) == (400, "This model's maximum context length is 8192 ")


def test_a_prompt_far_over_the_context_can_be_counted_or_cut(server):
    request = {"model": "m", "messages": user("word " * 70_000)}
    assert answer(server, "/tokenize", **request)["count"] > 70_000
    assert answer(server, "/v1/messages/count_tokens", **request)["input_tokens"] > 70_000
    cut = answer(server, CHAT, **request, truncate_prompt_tokens=100, max_tokens=1)
    assert cut["usage"]["prompt_tokens"] == 100


def test_the_fixed_limits_are_as_documented(server):
    tools = [{"type": "function", "function": {"name": f"f{number}"}} for number in range(1537)]
    request = {"model": "m", "messages": user("hi"), "max_tokens": 1}
    assert answer(server, CHAT, **request, tools=tools[:-1], stop=[str(number) for number in range(32)])
    status, _, body = post(server, CHAT, **request, tools=tools)
    assert (status, "1536" in body["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", b"408"),
        (b"POST /v1/completions HTTP/1.1\r\nHost", b"408"),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99\r\n\r\n{", b"408"),
        (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", b"413"),
        (b"GET /health HTTP/1.1\r\nX: " + b"a" * 2**16, b"431"),
    ],
    ids=["nothing", "half of the headers", "half of the body", "a promise of 100 GB", "endless headers"],
)
def test_a_request_that_never_ends_is_cut_off(server, sent, status):
    assert raw(server, sent).split()[1] == status
    wait_for(lambda: in_flight(server) == 0, "its slot to be free")


def test_overload_is_a_429_and_clients_that_stop_reading_are_dropped(server):
    process = psutil.Process(server.popen.pid)
    endless = {"model": "m", "messages": user("hi"), "stream": True, "logprobs": True, "top_logprobs": 20}
    with ExitStack() as clients:
        for _ in range(MOST_REQUESTS):
            clients.enter_context(unread_request(server, CHAT, **endless))
        wait_for(lambda: in_flight(server) == MOST_REQUESTS, "the requests")
        before = process.memory_info().rss
        status, headers, body = post(server, COMPLETIONS, model="m", prompt="hi")
        assert (status, headers["retry-after"], body["error"]["type"]) == (429, "1", "rate_limit_error")
        wait_for(lambda: in_flight(server) == 0, "the readers to be dropped", seconds=120)
    assert process.memory_info().rss - before < 300 * 2**20
    assert answer(server, COMPLETIONS, model="m", prompt="hi")["choices"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": "localhost:2"}, 403),
        ({"Origin": "http://rebound.example", "Host": "rebound.example"}, 403),
        ({"Origin": "http://localhost:2", "Host": "localhost:2"}, 200),
        ({"Origin": "app://an-editor"}, 200),
    ],
)
def test_a_page_on_another_origin_changes_nothing(server, headers, status):
    assert http("PATCH", f"{server.url}/draftlane/policy", {"depth": "auto"}, headers)[0] == status
    assert post(server, COMPLETIONS, headers, model="m", prompt="hi")[0] == status


def test_the_pipelines_own_controls_are_out_of_reach(server):
    assert post(server, "/busy_threshold", model="m")[0] == 404
    for nvext in (
        {"backend_instance_id": 1},
        {"annotations": ["draftlane:{}"]},
        {"agent_hints": {"priority": 9}},
    ):
        status = post(server, COMPLETIONS, model="m", prompt="hi", nvext=nvext)[0]
        assert (status, "'nvext', which is ignored" in server.log) == (200, True)
    pins = {
        "x-worker-instance-id": "1",
        "x-dynamo-worker-instance-id": "1",
    }  # No such worker, so it would fail.
    assert post(server, COMPLETIONS, pins, model="m", prompt="hi")[0] == 200


TOOL = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "hi"}]},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "ok", "tool_call_id": "1"},
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "object"}}}
SEEDS = {
    CHAT: {"messages": TURNS, "tools": [{"type": "function", "function": TOOL}], "response_format": SCHEMA},
    COMPLETIONS: {"prompt": ["hi", "ho"], "stop": ["x"], "stream_options": {"include_usage": True}},
    "/v1/responses": {
        "input": user("hi"),
        "tools": [{"type": "function", **TOOL}],
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {"messages": TURNS[:1], "system": "s", "tools": [{"name": "f", "input_schema": {}}]},
    "/v1/messages/count_tokens": {"messages": TURNS[:1], "system": [{"type": "text", "text": "s"}]},
}
ODD = [None, True, False, 0, 1, -1, 2, 0.5, 2**31, 2**64, 1e308, "", " ", "\0", "text", "auto", "é" * 999]
ODD += [[], {}, [[]], [{}], [None], [""], [2**31], [[1]], {"type": "text"}, {"type": "function"}, {"1": 1}]


def mutated(path, rng):
    from draftlane.frontend.vllm.routes import ROUTES

    body = {"model": "m", "stream": rng.random() < 0.5, **copy.deepcopy(SEEDS[path])}
    for _ in range(rng.randint(1, 2)):
        holder, key = (
            body,
            rng.choice([*sorted(ROUTES[path].fields), "speculation", "prediction", *list(SEEDS[path]) * 8]),
        )
        inner = body.get(key)
        while inner and isinstance(inner, list | dict) and rng.random() < 0.8:
            holder, key = inner, rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            inner = holder[key]
        holder[key] = copy.deepcopy(rng.choice(ODD))
    data = bytearray(
        json.dumps(body | {"max_output_tokens" if "input" in body else "max_tokens": 2}).encode()
    )
    if rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


@pytest.mark.parametrize("path", SEEDS)
def test_no_input_gives_a_500(server, path):
    rng, statuses = random.Random(path), {}
    for _ in range(400):
        status, _, reply = http("POST", server.url + path, body := mutated(path, rng))
        statuses.setdefault(status, []).append((body, reply))
        assert status == 200 or "message" in json.loads(reply)["error"]
    assert statuses.keys() - {404} == {200, 400}, [
        cases[:9] for code, cases in statuses.items() if code >= 500
    ]
    assert not [case for case in statuses[200] if b'"error":{' in case[1]]


def test_no_change_of_policy_gives_a_500(server):
    for name in ("model", "lane", "depth", "max_depth", "weight", "other"):
        statuses = {http("PATCH", f"{server.url}/draftlane/policy", {name: value})[0] for value in ODD}
        assert statuses <= {200, 400}


def test_tls_is_a_flag_and_keys_leave_the_process_list(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
    request = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    subprocess.run([*request, *names], check=True, capture_output=True)
    swapped = draftlane("frontend", "--tls-cert-path", key, "--tls-key-path", certificate)
    assert (swapped.returncode, "PEM" in swapped.stderr) == (2, True)

    flags = ("--tls-cert-path", certificate, "--tls-key-path", key, "--api-key", "open-sesame")
    with Frontend("serve", SMALL_MODEL, *SIMULATED, *flags) as server:
        wait_for(lambda: "Ready" in server.log or server.assert_alive(), "the server")
        url = server.url.replace("http", "https")
        with urlopen(f"{url}/health", context=ssl.create_default_context(cafile=certificate)) as health:
            assert health.status == 200
        assert "SSL_CERT_FILE" in draftlane("status", "--url", url).stderr
        trust = {"SSL_CERT_FILE": str(certificate)}
        assert "API key" in draftlane("status", "--url", url, env=trust).stderr
        assert draftlane("status", "--url", url, "--api-key", "open-sesame", env=trust).returncode == 0
        assert "sesame" not in str(psutil.Process(server.popen.pid).cmdline()) + server.log

        subprocess.run([*request, *names], check=True, capture_output=True)
        served = partial(ssl.get_server_certificate, ("127.0.0.1", urlsplit(url).port))
        wait_for(lambda: served() == certificate.read_text(), "the renewed certificate")


def test_a_prompt_beyond_what_nats_carries_is_refused_for_its_size():
    with Cluster() as cluster:
        cluster.front = cluster.frontend("--request-plane", "nats")
        cluster.simulated("m", 1, "--request-plane", "nats", "--max-model-len", "500000")
        status, _, body = post(cluster.front, COMPLETIONS, model="m", prompt=[40_000] * 400_000, max_tokens=1)
        assert 400 <= status < 500, body
        assert answer(cluster.front, COMPLETIONS, model="m", prompt="hi", max_tokens=1)["choices"]
