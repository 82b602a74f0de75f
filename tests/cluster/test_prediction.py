"""OpenAI's `prediction`, from the SDK to simulated workers and back, on real NATS and etcd."""

import openai
import pytest

from tests.support.api import COMPLETIONS, answer, post, say, user
from tests.support.processes import DRAFTLANE, SMALL_MODEL, Cluster, Process, wait_for

SIM = ("--engine", "sim", "--served-model-name")
# Each word is one token. Eight of the prediction's eleven are in the answer.
PREDICTION = {"type": "content", "content": " one two three four red green blue five six seven eight"}
ANSWER = "Here is the list: one two three four and five six seven eight"
LOST_MIDWAY = """
from draftlane.cli import main
from draftlane.engines.base import EngineDeadError
from draftlane.engines.sim.engine import SimEngine

async def generate(self, request, whole=SimEngine.generate):
    print(f"predicted {len(request.prediction)} resumed {bool(request.resumed)}", flush=True)
    tokens = 0
    async for output in whole(self, request):
        yield output
        tokens += len(output.tokens)
        if tokens >= 10 and not request.resumed:
            raise EngineDeadError

SimEngine.generate = generate
main.main()
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.front = cluster.frontend()
        cluster.router()
        cluster.worker(*SIM, "m", "--speculate", "ngram", "--tool-call-parser", "hermes")
        cluster.worker(*SIM, "m", "--speculate", "off")
        cluster.worker(*SIM, "split", "--speculate", "off", "--role", "prefill")
        cluster.worker(*SIM, "split", "--speculate", "ngram", "--role", "decode")
        lossy = (
            DRAFTLANE[0],
            "-c",
            LOST_MIDWAY,
            "worker",
            SMALL_MODEL,
            *SIM,
            "moved",
            "--speculate",
            "ngram",
        )
        cluster.lossy = [cluster.enter_context(Process(*lossy, env=cluster.env)) for _ in range(2)]
        cluster.wait_for_workers(cluster.front, 5)
        yield cluster


def counts(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def complete(cluster, **fields):
    return answer(
        cluster.front, COMPLETIONS, **{"model": "m", "prompt": say(ANSWER), "max_tokens": 40} | fields
    )


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_gets_the_counts_in_chat(cluster, stream, n):
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    with openai.OpenAI(base_url=f"{cluster.front.url}/v1", api_key="unused", max_retries=0) as client:
        raw = client.chat.completions.with_raw_response.create(
            model="m", messages=user(say(ANSWER)), prediction=PREDICTION, n=n, **options
        )
        chunks = list(raw.parse()) if stream else [raw.parse()]
    assert raw.headers["x-draftlane-route"].startswith("prediction; kind=short+prediction")
    assert counts(chunks[-1].usage.model_dump()) == (8 * n, 3 * n)
    assert not any("speculation" in chunk.model_extra for chunk in chunks)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (8, 3)),
        ({"stop": " and"}, (4, 7)),
        ({"max_tokens": 8}, (3, 8)),
        ({"speculation": {"report": True}}, (8, 3)),
        ({"speculation": {"lane": "plain"}}, (0, 0)),
        ({"speculation": {"lane": "ngram", "enabled": False}}, (0, 0)),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_completions(cluster, fields, expected, stream):
    body = complete(
        cluster, prediction=PREDICTION, stream=stream, stream_options={"include_usage": True}, **fields
    )
    last = body[-1] if stream else body
    assert counts(last["usage"]) == expected
    assert ("speculation" in last) == ("report" in fields.get("speculation", {}))


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_keeps_its_counts(cluster, stream):
    call = '<tool_call>{"name": "f", "arguments": {"text": "a one two three four"}}</tool_call>'
    request = {"messages": user(say(call)), "tools": [{"type": "function", "function": {"name": "f"}}]}
    request |= {"prediction": PREDICTION, "stream": stream, "stream_options": {"include_usage": True}}
    body = answer(cluster.front, "/v1/chat/completions", model="m", **request)
    assert "tool_calls" in str(body)
    assert counts((body[-1] if stream else body)["usage"]) == (4, 7)


def test_an_opt_out_wins(cluster):
    _, headers, _ = post(cluster.front, COMPLETIONS, model="m", prompt="hi", prediction=PREDICTION, seed=1)
    assert headers["x-draftlane-route"].startswith("opted-out")


def test_it_reaches_a_decode_worker(cluster):
    def split():
        body = complete(cluster, model="split", prediction=PREDICTION, speculation={"report": True})
        return body["speculation"]["transferred_prompt_tokens"] and body

    assert counts(wait_for(split, "the workers to pair")["usage"]) == (8, 3)


def test_after_a_migration_the_counts_cover_the_whole_answer(cluster):
    text = complete(cluster, prompt="hi")["choices"][0]["text"]
    request = {"prompt": "hi", "prediction": {"type": "content", "content": text}}
    stayed = complete(cluster, **request, speculation={"lane": "ngram"})
    moved = complete(cluster, **request, model="moved")
    accepted, rejected = counts(moved["usage"])
    assert moved["choices"][0]["text"] == text
    assert (accepted, rejected) == counts(stayed["usage"])
    assert accepted > 20
    logs = "".join(worker.log for worker in cluster.lossy)
    assert all(f"predicted {accepted + rejected} resumed {resumed}" in logs for resumed in (False, True))
