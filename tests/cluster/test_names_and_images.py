"""Served names, adapters and images, from a client to simulated workers."""

import base64
import json
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.api import CHAT, answer, post, say, user
from tests.support.images import APIS, MESSAGES, RESPONSES, data_url, picture, prompt_tokens, question
from tests.support.processes import Cluster, Frontend, http, wait_for

IMAGE_TOKENS = 100
SEES = ("--sim-image-tokens", IMAGE_TOKENS, "--allowed-media-domains", "127.0.0.1")
LIMITS = ("--max-images", 10, "--max-image-bytes", 50_000, "--max-image-pixels", 1_000_000)
RED = data_url(picture())


def adapters(*modules):
    return ("--enable-lora", "--lora-modules", *modules)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "allowed").mkdir()
    for path in (folder / "allowed" / "red.png", folder / "red.png"):
        path.write_bytes(picture())
    (folder / "allowed" / "link.png").symlink_to(folder / "red.png")
    return folder


@pytest.fixture(scope="module")
def cluster(folder):
    """`m` has a plain lane with an adapter, and a drafting lane in which only one worker takes images."""
    with Cluster() as cluster:
        cluster.front = cluster.enter_context(Frontend("frontend", *LIMITS, env=cluster.env, cold=False))

        def start(*flags):
            return cluster.worker("--engine", "sim", "--sim-step-ms", 1, "--served-model-name", *flags)

        shaped = ("--response-role", "bot", "--enable-force-include-usage", "--enable-log-requests")
        start("m", "--speculate", "off", *adapters("sql=acme/sql"), *shaped)
        cluster.sees = start("m", "gpt-4o", *SEES, "--allowed-local-media-path", folder / "allowed")
        cluster.blind = start("m")
        logs = ("--enable-log-requests", "--enable-log-outputs")
        start("split", "--role", "decode", *SEES, *logs, *adapters("a=acme/a", "b=acme/b", "c=acme/c"))
        start("split", "--role", "prefill", *SEES, *logs, *adapters("a=acme/a", "b=acme/another"))
        cluster.wait_for_workers(cluster.front, 4)
        yield cluster


@pytest.fixture(scope="module")
def front(cluster):
    return cluster.front


@pytest.fixture(scope="module")
def web():
    """A web server on loopback. `localhost` also leads to it, and is not among the allowed domains."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.headers["host"].partition(":")[0], self.path))
            redirects = {"/moved": "/red", "/away": f"http://localhost:{port}/red", "/loop": "/loop"}
            files = {"/red": picture(), "/page": b"<html>", "/large": picture() + bytes(60_000)}
            if self.path in redirects:
                self.send_response(302)
                self.send_header("location", redirects[self.path])
            else:
                self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port, server.asked = server.server_port, asked
        server.url = f"http://127.0.0.1:{port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def refusal(front, path=CHAT, **body):
    status, _, parsed = post(front, path, **{"model": "m"} | body)
    assert status == 400, parsed
    return parsed["error"]["message"]


def test_every_name_is_listed_and_an_adapter_has_its_parent(front):
    cards = json.loads(http("GET", f"{front.url}/v1/models")[2])["data"]
    assert {card["id"]: card["parent"] for card in cards} == {
        **dict.fromkeys(["m", "gpt-4o", "split"]),
        **{"sql": "m", "a": "split", "b": "split", "c": "split"},
    }
    assert json.loads(http("GET", f"{front.url}/v1/models/sql")[2])["parent"] == "m"


def test_an_alias_is_answered_under_the_first_name(front):
    assert answer(front, CHAT, model="gpt-4o", messages=user("Hi"), max_tokens=2)["model"] == "m"


@pytest.mark.parametrize("api", APIS)
def test_an_adapter_goes_only_to_its_lane_and_is_answered_under_its_name(front, api):
    for _ in range(4):
        status, headers, parsed = post(front, api, model="sql", **question("Hi", api=api))
        assert (status, parsed["model"], headers["x-draftlane-lane"][:5]) == (200, "sql", "plain")
    assert "no lane 'ngram'" in refusal(
        front, model="sql", messages=user("Hi"), speculation={"lane": "ngram"}
    )


def test_a_workers_flags_shape_its_lanes_answers_and_no_others(front):
    def first_chunk(lane):
        body = {"messages": user("Hi"), "max_tokens": 2, "stream": True, "speculation": {"lane": lane}}
        return answer(front, CHAT, model="m", **body)[0]

    plain, ngram = first_chunk("plain"), first_chunk("ngram")
    assert (plain["choices"][0]["delta"]["role"], "usage" in plain) == ("bot", True)
    assert (ngram["choices"][0]["delta"]["role"], "usage" in ngram) == ("assistant", False)
    wait_for(lambda: "Received request" in front.log, "vLLM's log of requests", seconds=5)


def test_the_log_of_outputs_has_all_of_a_stream(front):
    text = "one two three four five six seven eight nine ten eleven twelve"
    answer(front, CHAT, model="split", messages=user(say(text)), stream=True)
    wait_for(lambda: repr(text) in front.log, "the whole answer in the log", seconds=5)


@pytest.mark.parametrize("api", APIS)
def test_an_image_counts_with_its_true_tokens_and_reaches_only_a_worker_that_takes_it(cluster, api):
    front, text = cluster.front, "<image>\n<image>\nWhat is this?"
    without = prompt_tokens(answer(front, api, model="m", **question(text, api=api)))
    for number in range(4):
        headers = {"x-request-id": f"{api}-{number}"}
        seen = answer(front, api, headers=headers, model="m", **question("What is this?", RED, RED, api=api))
        assert prompt_tokens(seen) == without + 2 * IMAGE_TOKENS
        wait_for(lambda: f"{api}-{number}" in cluster.sees.log, "the worker's log")  # noqa: B023


def test_the_routes_that_count_agree_with_the_answer(front):
    used = prompt_tokens(answer(front, CHAT, model="m", **question("Hi", RED)))
    assert answer(front, "/tokenize", model="m", messages=question("Hi", RED)["messages"])["count"] == used
    counted = answer(front, f"{MESSAGES}/count_tokens", model="m", **question("Hi", RED, api=MESSAGES))
    assert counted["input_tokens"] == used
    options = {"stream": True, "stream_options": {"include_usage": True}, "n": 2}
    assert prompt_tokens(answer(front, CHAT, model="m", **question("Hi", RED), **options)[-1]) == used


def test_the_image_of_a_large_request_is_counted_too(front):
    text = "word " * 30_000
    seen = answer(front, "/tokenize", model="m", **question(text, RED))
    without = answer(front, "/tokenize", model="m", **question(f"<image>\n{text}"))
    assert seen["count"] == without["count"] + IMAGE_TOKENS


@pytest.mark.parametrize("encode", [base64.encodebytes, base64.urlsafe_b64encode])
def test_base64_means_the_same_however_it_was_written(front, encode):
    file = picture(format="JPEG")
    urls = (data_url(file), f"data:image/jpeg;base64,{encode(file).decode()}")
    plain, other = (answer(front, "/tokenize", model="m", **question("Hi", url)) for url in urls)
    assert other["tokens"] == plain["tokens"]


def test_an_image_in_a_tools_result_is_seen(front):
    image = question("", RED, api=MESSAGES)["messages"][0]["content"][0]
    messages = [
        *user("Look"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [image]}]},
    ]
    assert prompt_tokens(answer(front, MESSAGES, model="m", messages=messages, max_tokens=2)) > IMAGE_TOKENS


def test_an_answer_ends_with_the_context_that_its_images_leave(front):
    body = question("word " * 7900, RED, max_tokens=8192)
    assert answer(front, CHAT, model="m", ignore_eos=True, **body)["usage"]["total_tokens"] == 8192
    assert "maximum context length" in refusal(front, **question("word " * 7900, *[RED] * 4))


REFUSED = {
    "--max-images": question("Hi", *[RED] * 11),
    "--limit-mm-per-prompt": question("Hi", *[RED] * 9),
    "--max-image-bytes": question("Hi", data_url(picture() + bytes(60_000))),
    "--max-image-pixels": question("Hi", *[data_url(picture(size=(800, 800)))] * 2),
    "one of these formats": question("Hi", data_url(b"GIF")),
    "broken base64": question("Hi", "data:image/png;base64,A"),
    "Encode the whole file": question("Hi", RED[:60] + "%2B%2F%3D%3D" + RED[60:]),
    "not in base64": question("Hi", "data:image/png,abc"),
    "no `data:` or `https:` URL": question("Hi", "red.png"),
    "has no URL": question("Hi", None),
    "--no-language-model-only": question("Hi", RED) | {"speculation": {"lane": "plain"}},
    "cut an image": question("Hi", RED) | {"truncate_prompt_tokens": 5},
    "lose the images": question("Hi", RED) | {"use_beam_search": True, "n": 2},
    "Send text or images": {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]},
}


@pytest.mark.parametrize("fix", REFUSED)
def test_a_refusal_names_the_cause(front, fix):
    assert fix in refusal(front, **REFUSED[fix])


@pytest.mark.parametrize(("api", "path"), [(CHAT, "/red"), (RESPONSES, "/moved"), (MESSAGES, "/red")])
def test_an_image_is_fetched_from_an_allowed_host(front, web, api, path):
    fetched = answer(front, api, model="m", **question("Hi", web.url + path, api=api))
    assert prompt_tokens(fetched) == prompt_tokens(
        answer(front, api, model="m", **question("Hi", RED, api=api))
    )


def test_no_other_host_is_asked(front, web):
    elsewhere = web.url.replace("127.0.0.1", "localhost")
    for url in (f"{elsewhere}/red", f"{web.url}/away"):
        assert "--allowed-media-domains" in refusal(front, **question("Hi", url))
    mislabelled = {"type": "text", "text": "Hi", "uuid": "1", "image_url": {"url": f"{elsewhere}/red"}}
    post(front, CHAT, model="m", messages=[{"role": "user", "content": [mislabelled]}], max_tokens=1)
    assert {host for host, _ in web.asked} == {"127.0.0.1"}


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/gone", "404"), ("/page", "formats"), ("/large", "--max-image-bytes"), ("/loop", "redirected")],
)
def test_a_fetch_that_fails_is_the_requests_fault(front, web, path, cause):
    assert cause in refusal(front, **question("Hi", web.url + path))


def test_a_file_is_read_only_from_the_allowed_folder(front, folder):
    assert answer(front, CHAT, model="m", **question("Hi", f"file://{folder}/allowed/red.png"))
    for path in ("red.png", "allowed/../red.png", "allowed/link.png"):
        assert "--allowed-local-media-path" in refusal(front, **question("Hi", f"file://{folder}/{path}"))


def test_only_a_prefill_worker_with_the_same_adapter_and_images_computes_the_prompt(front):
    def transferred(model, *images):
        body = question("Hi", *images) | {"speculation": {"report": True}}
        return answer(front, CHAT, model=model, **body)["speculation"]["transferred_prompt_tokens"]

    plain = wait_for(lambda: transferred("split"), "the pair")
    assert transferred("a") == plain
    assert transferred("a", RED) > plain + IMAGE_TOKENS
    assert (transferred("b"), transferred("c", RED)) == (0, 0)


def test_a_stream_with_an_image_and_an_adapter_migrates_with_exact_usage(cluster):
    front = cluster.front
    workers = cluster.simulated("lossy", 2, *SEES, *adapters("tuned=acme/tuned"))
    body = question("Hi", RED, max_tokens=40) | {"model": "tuned", "ignore_eos": True, "min_tokens": 40}
    expected = prompt_tokens(answer(front, CHAT, **body | {"max_tokens": 1, "min_tokens": 1}))
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(front.url + CHAT, json.dumps(body).encode(), {"x-request-id": "moves"})
    with urllib.request.urlopen(request) as stream:
        stream.readline()
        first = wait_for(lambda: [each for each in workers if "request moves" in each.log], "its worker")[0]
        first.popen.kill()
        usage = json.loads(stream.read().split(b"data: ")[-2])["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (expected, 40)
    assert all("request moves" in each.log for each in workers)
