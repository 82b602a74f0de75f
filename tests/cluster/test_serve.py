"""`draftlane serve` on the simulated engine."""

import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import CHAT, COMPLETIONS, answer, post, say, unread_request, user
from tests.support.metrics import Scrape
from tests.support.processes import SMALL_MODEL, draftlane, free_port, http, serve, wait_for

SIM = ("--engine", "sim", "--served-model-name", "m")
REPORT = {"report": True}


@pytest.fixture(scope="module")
def server():
    flags = ("--depth", "3", "--max-depth", "6", "--sim-accepted", "3,0,1,3", "--max-num-seqs", "2")
    with serve(SMALL_MODEL, *SIM, *flags) as server:
        yield server


def in_engine(server):
    (worker,) = server.workers()
    return worker["running"], worker["waiting"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_report_counts_every_step(server, stream):
    status, headers, body = post(
        server, COMPLETIONS, model="m", prompt="hi", max_tokens=12, stream=stream, speculation=REPORT
    )
    last = body[-1] if stream else body
    assert (status, last["model"]) == (200, "m")
    assert last["speculation"] == {
        "lane": headers["x-draftlane-lane"],
        "method": "ngram",
        "steps": 4,
        "drafted": 12,
        "accepted": 7,
        "mean_accepted_length": 2.75,
        "per_position": [0.75, 0.5, 0.5, 0, 0, 0],
        "by_source": {"ngram": {"drafted": 12, "accepted": 7}, "engine": {"drafted": 0, "accepted": 0}},
        "prefill": "local",
        "transferred_prompt_tokens": 0,
    }


@pytest.mark.parametrize("stream", [False, True])
def test_the_report_sums_the_choices(server, stream):
    body = answer(
        server, COMPLETIONS, model="m", prompt="hi", max_tokens=12, n=2, stream=stream, speculation=REPORT
    )
    assert (body[-1] if stream else body)["speculation"]["accepted"] == 14


@pytest.mark.parametrize(
    ("path", "prompt"), [(CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Hi"})]
)
def test_fields_without_effect_are_accepted(server, path, prompt):
    fields = dict.fromkeys(("user", "safety_identifier", "prompt_cache_key"), "a")
    fields |= {
        "store": False,
        "service_tier": "auto",
        "prompt_cache_retention": "24h",
        "metadata": {"a": "b"},
    }
    with_them, without = (
        answer(server, path, model="m", max_tokens=4, **prompt, **each) for each in (fields, {})
    )
    assert with_them["choices"] == without["choices"]


@pytest.mark.parametrize("option", [{"logit_bias": {"5": 1}}, {"min_p": 0.1}])
def test_what_drafts_would_break_is_served_without_them(server, option):
    report = answer(server, COMPLETIONS, model="m", prompt="hi", speculation=REPORT, **option)["speculation"]
    assert (report["method"], report["drafted"]) == ("ngram", 0)


def test_nothing_is_added_to_an_answer_unless_asked_for(server):
    assert not {"speculation", "nvext"} & answer(server, COMPLETIONS, model="m", prompt="hi").keys()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "status", "mentions"),
    [
        ({"model": "other"}, 404, "Served here: m"),
        ({"max_tokens": 9000}, 400, "maximum context length is 8192"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "--tool-call-parser"),
        ({"messages": [{"content": "hi"}]}, 400, "role"),
        ({"speculation": {"lane": "nowhere"}}, 400, "ngram-"),
    ],
)
def test_errors_have_a_true_status_and_openais_shape(server, body, status, mentions, stream):
    got, _, error = post(server, CHAT, **{"model": "m", "messages": user("hi"), "stream": stream} | body)
    assert (got, error["error"].keys()) == (status, {"message", "type", "param", "code"})
    assert mentions in error["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", CHAT, b"{", 400),
        ("POST", CHAT, b"[]", 400),
        ("GET", CHAT, None, 405),
        ("POST", "/busy_threshold", b"{}", 404),
    ],
)
def test_wrong_calls(server, method, path, body, status):
    got, _, error = http(method, server.url + path, body)
    assert (got, bool(json.loads(error)["error"]["message"])) == (status, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine_whether_running_or_queued(server, stream):
    endless = {
        "model": "m",
        "prompt": "hi",
        "max_tokens": 8000,
        "stream": stream,
        "speculation": {"enabled": False},
    }
    with unread_request(server, COMPLETIONS, n=2, **endless):
        wait_for(lambda: in_engine(server) == (2, 0), "a full batch")
        with unread_request(server, COMPLETIONS, **endless):
            wait_for(lambda: in_engine(server) == (2, 1), "a queue")
        wait_for(lambda: in_engine(server) == (2, 0), "the queue to empty", seconds=10)
    wait_for(lambda: in_engine(server) == (0, 0), "the batch to empty", seconds=10)  # Unaborted: 80 s.


def test_policy_needs_no_servers(server):
    def drafted_per_step():
        """In the better of two answers, since one step in 200 has no drafts."""
        answers = [answer(server, COMPLETIONS, model="m", prompt="hi", speculation=REPORT) for _ in range(2)]
        return max(each["speculation"]["drafted"] / each["speculation"]["steps"] for each in answers)

    assert draftlane("policy", "--url", server.url, "--depth", "5").returncode == 0
    assert drafted_per_step() == 5
    too_deep = draftlane("policy", "--url", server.url, "--depth", "7")
    assert (too_deep.returncode, "--max-depth 7" in too_deep.stderr) == (2, True)
    assert draftlane("policy", "--url", server.url, "--reset").returncode == 0
    assert drafted_per_step() == 3


def test_status_and_metrics_show_acceptance_and_depth(server):
    answer(server, COMPLETIONS, model="m", prompt="hi")
    wait_for(
        lambda: (
            server.lanes()[0]["speculation"]["accepted"] and server.workers()[0]["governor"]["depth"] == 3
        ),
        "a report",
    )
    assert "3 of 6  pinned" in draftlane("status", "--url", server.url).stdout
    families = text_string_to_metric_families(http("GET", f"{server.url}/metrics")[2].decode())
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["draftlane_depth"] == 3
    assert 0 < samples["vllm:spec_decode_num_accepted_tokens_total"] < samples["vllm:generation_tokens_total"]
    assert {"http_requests_total", "draftlane_estimated_acceptance"} <= samples.keys()


def test_the_latencies_have_dynamos_names(server):
    before = Scrape(server)
    usage = answer(server, CHAT, model="m", messages=user("hi"), max_tokens=12)["usage"]
    after = Scrape(server)

    def added(name, **labels):
        name = f"dynamo_frontend_{name}"
        return after.sum(name, **labels) - before.sum(name, **labels)

    assert added("time_to_first_token_seconds_count") == 1
    assert added("inter_token_latency_seconds_count") == 11
    assert added("tokenizer_latency_ms_sum", operation="tokenize") > 0
    worker = {"worker_id": str(int(server.workers()[0]["id"], 16)), "worker_type": "decode"}
    last = "dynamo_frontend_worker_last_"
    assert after.values(last + "input_sequence_tokens", **worker) == [usage["prompt_tokens"]]
    assert after.sum(last + "time_to_first_token_seconds", **worker) > 0
    assert after.sum(last + "inter_token_latency_seconds", **worker) > 0
    assert len(after.families) == len({family.name for family in after.families})


def test_status_and_metrics_count_drafts_by_source(server):
    answer(server, COMPLETIONS, model="m", prompt="hi")
    wait_for(lambda: server.lanes()[0]["speculation"]["by_source"]["ngram"]["accepted"], "a report")
    families = text_string_to_metric_families(http("GET", f"{server.url}/metrics")[2].decode())
    samples = {
        (each.name, each.labels.get("source")): each.value for family in families for each in family.samples
    }
    for kind in ("draft", "accepted"):
        total = samples[f"vllm:spec_decode_num_{kind}_tokens_total", None]
        assert [samples[f"draftlane_{kind}_tokens_total", source] for source in ("ngram", "engine")] == [
            total,
            0,
        ]


def test_a_key_guards_all_but_health_and_the_log_holds_neither_key_nor_prompt():
    with serve(SMALL_MODEL, *SIM, env={"DRAFTLANE_API_KEY": "the-key"}) as server:
        for path in ("/v1/models", "/metrics", "/draftlane/status"):
            assert http("GET", server.url + path)[0] == 401
        assert "Give it with --api-key" in draftlane("status", "--url", server.url).stderr
        key, logged = (
            {"authorization": "Bearer the-key"},
            wait_for(lambda: "curl" in server.log and server.log, "ready"),
        )
        assert post(server, CHAT, key, model="m", messages=user(say("a secret")))[0] == 200
        assert post(server, CHAT, key, model="m", messages=user("a secret"), max_tokens=9000)[0] == 400
        assert post(server, CHAT, key, model="m", messages=[{"content": "a secret"}])[0] == 400
        assert server.stop() == 0
        assert "the-key" not in server.log
        assert "secret" not in server.log
        expected = ("Draining on", "is gone", "request_id=", "takes request")
        for line in server.log.removeprefix(logged).splitlines():
            assert any(words in line for words in expected), line


def test_sigterm_finishes_the_answers_under_way():
    with serve(SMALL_MODEL, *SIM, "--speculate", "off") as server, ThreadPoolExecutor() as pool:
        pending = pool.submit(answer, server, COMPLETIONS, model="m", prompt="hi", max_tokens=300)
        wait_for(lambda: in_engine(server) == (1, 0), "the request")
        server.popen.send_signal(signal.SIGTERM)
        assert pending.result()["usage"]["completion_tokens"] == 300
        assert server.popen.wait(30) == 0


def test_a_busy_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = draftlane("serve", SMALL_MODEL, *SIM, env={"DYN_HTTP_PORT": str(port)})
    assert (result.returncode, f"Port {port} is in use" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "status", "mentions"),
    [
        (["worker", SMALL_MODEL, *SIM, "--dtype", "float32"], 2, "--dtype"),
        (["worker", SMALL_MODEL, *SIM, "--sim-acceptance", "2"], 2, "--sim-acceptance"),
        (["worker", SMALL_MODEL, "--port", "1"], 2, "--http-port"),
        (["router", "--depth", "1"], 2, "--depth"),
        (["router"], 1, "NATS_SERVER"),
        (["status"], 1, "--url"),
    ],
)
def test_a_failure_is_one_line(arguments, status, mentions):
    closed = str(free_port())
    result = draftlane(*arguments, env={"NATS_SERVER": f"nats://127.0.0.1:{closed}", "DYN_HTTP_PORT": closed})
    assert result.returncode == status
    assert mentions in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_a_frontend_without_vllm_says_how_to_install_it():
    script = "import sys; sys.modules['vllm'] = None; from draftlane.cli.main import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", script, "frontend"], capture_output=True, text=True)
    assert (result.returncode, "pip install '.[cpu]'" in result.stderr) == (1, True)


def test_frontend_and_router_load_neither_torch_nor_vllm_and_help_loads_no_runtime():
    script = """
import sys
import draftlane.cli.main, draftlane.cli.serve
assert not {"dynamo", "pydantic", "aiohttp"} & sys.modules.keys()
import draftlane.frontend.service, draftlane.router.service
assert not {"torch", "vllm", "transformers"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
