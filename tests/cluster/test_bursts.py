"""What a client sees must not depend on how many tokens each step yields."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.api import CHAT, COMPLETIONS, answer, say, user
from tests.support.processes import SMALL_MODEL, serve
from tests.support.reasoner import write_reasoner

SIM = ("--engine", "sim", "--served-model-name", "m", "--sim-step-ms", "0", "--sim-token-ms", "0")
BURSTS = ("--depth", "15", "--max-depth", "15", "--sim-acceptance", "0.8")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def plain_text():
    with serve(SMALL_MODEL, *SIM, *BURSTS) as server:
        yield server


@pytest.fixture(scope="module")
def with_parsers(tmp_path_factory):
    parsers = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    with serve(write_reasoner(tmp_path_factory.mktemp("reasoner")), *SIM, *BURSTS, *parsers) as server:
        yield server


def seen(server, path, stream, drafts, **body):
    """All that a client can tell from an answer, and the report."""
    body |= {"model": "m", "temperature": 0, "speculation": {"enabled": drafts, "report": True}}
    parsed = answer(server, path, stream=stream, stream_options={"include_usage": True}, **body)
    chunks = parsed if stream else [parsed]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    parts = [
        choice.get("delta") or choice.get("message") or {"content": choice.get("text")} for choice in choices
    ]
    logprobs = [choice.get("logprobs") or {} for choice in choices]
    calls = {}
    for part in parts:
        for position, call in enumerate(part.get("tool_calls", ())):
            name, arguments = calls.get(index := call.get("index", position), ("", ""))
            calls[index] = (
                name + call["function"].get("name", ""),
                arguments + call["function"].get("arguments", ""),
            )
    usage = chunks[-1]["usage"]
    return {
        "text": "".join(part.get("content") or "" for part in parts),
        "reasoning": "".join(part.get("reasoning_content") or "" for part in parts),
        "calls": list(calls.values()),
        "finish": [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        "logprobs": {
            key: [entry for each in logprobs for entry in each.get(key) or ()]
            for key in ("content", "tokens", "token_logprobs", "top_logprobs")
        },
        "usage": (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]),
    }, chunks[-1]["speculation"]


PIECES = st.sampled_from([" one", " two", "END", " ", "\n\n", "😀", "é", "日本", ".", "EN", '"'])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    path=st.sampled_from([CHAT, COMPLETIONS]),
    text=st.lists(PIECES, min_size=8, max_size=30).map("".join),
    stop=st.lists(st.sampled_from(["END", "e t", "😀.", "\n\n one", "本"]), max_size=2, unique=True),
    limits=st.tuples(st.integers(0, 10), st.integers(1, 60)).map(sorted),
    keep_stop=st.booleans(),
    stream=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_text_finish_logprobs_and_usage(plain_text, path, text, stop, limits, keep_stop, stream, seed):
    body = {"messages": user(say(text)), "logprobs": True, "top_logprobs": 2}
    body = body if path == CHAT else {"prompt": say(text), "logprobs": 2}
    body |= {"stop": stop, "min_tokens": limits[0], "max_tokens": limits[1], "seed": seed}
    body |= {"include_stop_str_in_output": keep_stop}
    one_by_one, plain_report = seen(plain_text, path, stream=False, drafts=False, **body)
    in_bursts, report = seen(plain_text, path, stream, drafts=True, **body)
    assert in_bursts == one_by_one
    assert plain_report["steps"] == one_by_one["usage"][1] - 1
    assert report["steps"] - report["drafted"] / 15 in (0, 1)  # One step in 200 is the speedup's baseline.
    assert 1 + report["steps"] + report["accepted"] >= in_bursts["usage"][1]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_tool_calls(with_parsers, stream):
    calls = "".join(
        f"<tool_call>{json.dumps({'name': 'add', 'arguments': {'a': a}})}</tool_call>" for a in (1, 2)
    )
    body = {"messages": user(say(f"<think>Two sums.</think>Adding.{calls}")), "tools": TOOLS}
    one_by_one, _ = seen(with_parsers, CHAT, stream=False, drafts=False, **body)
    assert (one_by_one["reasoning"], one_by_one["text"], one_by_one["finish"]) == (
        "Two sums.",
        "Adding.",
        ["tool_calls"],
    )
    assert [(name, json.loads(text)) for name, text in one_by_one["calls"]] == [
        ("add", {"a": a}) for a in (1, 2)
    ]
    for seed in range(60):
        in_bursts, report = seen(with_parsers, CHAT, stream, drafts=True, seed=seed, **body)
        assert in_bursts == one_by_one, seed
        assert report["accepted"] > 0
