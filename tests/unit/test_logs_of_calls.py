"""What gateways, tracers and agents log. Every form gives the same conversation, and each answer once."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.tuning.prompts import PromptFile, read_prompts, read_transcripts


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def parts(kind, text):
    return [{"type": kind, "text": text}]


def completion(message):
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message}]}


def saved(folder, records, name="log.jsonl"):
    (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return PromptFile(folder / name)


def answers(*files):
    return [each.messages[index] for each in read_transcripts(*files) for index in each.answers]


CALL = {"id": "t1", "type": "function", "function": {"name": "cat", "arguments": '{"path": "a"}'}}
CHAT = [
    user("Fix it."),
    assistant("Looking.", reasoning_content="Hm.", tool_calls=[CALL]),
    {"role": "tool", "content": "x = 1", "tool_call_id": "t1"},
    assistant("Done."),
]
BLOCKS = [
    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
    *parts("text", "Looking."),
    {"type": "tool_use", "id": "t1", "name": "cat", "input": {"path": "a"}},
]
RESULT = user([{"type": "tool_result", "tool_use_id": "t1", "content": parts("text", "x = 1")}])
ANTHROPIC = [CHAT[0], assistant(BLOCKS), RESULT, assistant(parts("text", "Done."), type="message")]
ITEMS = [
    user(parts("input_text", "Fix it.")) | {"type": "message"},
    {"type": "reasoning", "summary": parts("summary_text", "Hm."), "content": None},
    assistant(parts("output_text", "Looking."), type="message"),
    {"type": "function_call", "id": "fc_1", "call_id": "t1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "t1", "output": "x = 1"},
    assistant(parts("output_text", "Done."), type="message"),
]


def response(items):
    return {"object": "response", "text": {"format": {"type": "text"}}, "output": items}


def event(uuid, message, **fields):
    return {"type": message["role"], "uuid": uuid, "sessionId": "s", "message": message, **fields}


def item(payload):
    return {"type": "response_item", "payload": payload}


CLAUDE_CODE = [
    {"type": "file-history-snapshot", "snapshot": {}},
    event("u1", CHAT[0], version="2.1.0"),
    *(event(f"a{number}", assistant([block], id="m1")) for number, block in enumerate(BLOCKS)),
    event("u2", RESULT),
    event("u2", RESULT),
    event("e1", assistant(parts("text", "API Error"), model="<synthetic>")),
    event("a9", assistant(parts("text", "Done."), id="m2")),
]
CODEX = [
    {"type": "session_meta", "payload": {"id": "s"}},
    *map(item, ITEMS),
    {"type": "event_msg", "payload": {"type": "agent_message", "message": "Done."}},
]
LOGS = {
    "chat": [{"messages": CHAT}],
    "a growing history": [{"messages": CHAT[:2]}, {"messages": CHAT}],
    "Anthropic": [{"messages": ANTHROPIC}],
    "Anthropic's calls": [
        {"request": {"messages": ANTHROPIC[:at]}, "response": ANTHROPIC[at]} for at in (1, 3)
    ],
    "Responses": [{"input": ITEMS}],
    "Responses' calls": [
        {"input": "Fix it.", "output": ITEMS[1:4]},
        {"body": {"input": ITEMS[:5]}, "response": {"status_code": 200, "body": response(ITEMS[5:])}},
    ],
    "LiteLLM": [
        {"messages": CHAT[:1], "response": completion(assistant("Cached.")), "cache_hit": True},
        {"messages": CHAT[:1], "response": "Timed out", "status": "failure"},
        *({"trace_id": "t", "messages": CHAT[:at], "response": completion(CHAT[at])} for at in (1, 3)),
    ],
    "LiteLLM's spend log": [
        {"messages": {}, "proxy_server_request": {"messages": CHAT[:at]}, "response": completion(CHAT[at])}
        for at in (1, 3)
    ],
    "Langfuse": [
        {"type": "SPAN", "input": "Fix it.", "output": "Done."},
        {"type": "GENERATION", "input": json.dumps(CHAT[:1]), "output": json.dumps(CHAT[1])},
        {"id": "t", "input": CHAT[:3], "output": "Done."},
        {"traceId": "t", "input": json.dumps(json.dumps({"messages": CHAT[:3]})), "output": CHAT[3]},
    ],
    "Claude Code": CLAUDE_CODE,
    "Codex": CODEX,
    "Codex's first format": [{"record_type": "state"}, *ITEMS],
    "mini-swe-agent": [{"info": {}, "messages": [*CHAT, {"role": "exit", "content": "diff"}]}],
    "mini-swe-agent on Responses": [
        {"messages": [ITEMS[0], response(ITEMS[1:4]), ITEMS[4], response(ITEMS[5:])]}
    ],
}


@pytest.mark.parametrize("name", LOGS)
def test_every_log_gives_the_same_answers_and_the_same_last_prompt(tmp_path, name):
    file = saved(tmp_path, LOGS[name])
    assert answers(file) == [CHAT[1], CHAT[3]]
    assert read_prompts(file)[-1].messages == tuple(CHAT[:3])


def test_a_trace_export_reads_as_a_table_too(tmp_path):
    with (tmp_path / "export.csv").open("w") as file:
        rows = [(json.dumps(CHAT[:at]), json.dumps(CHAT[at])) for at in (1, 3)]
        csv.writer(file).writerows([("input", "output"), *rows])
    assert answers(PromptFile(tmp_path / "export.csv")) == [CHAT[1], CHAT[3]]


@pytest.mark.parametrize(
    ("name", "warning"),
    [
        ("mini-swe-agent", "the role 'exit': line 1, turn 5."),
        ("Claude Code", "`file-history-snapshot`"),
        ("Claude Code", "no model wrote: line 8."),
        ("Codex", "`event_msg`"),
        ("LiteLLM", "(the call failed): line 2."),
        ("Langfuse", "no call to a model): line 1."),
    ],
)
def test_what_is_skipped_is_named(tmp_path, caplog, name, warning):
    answers(saved(tmp_path, LOGS[name]))
    assert warning in caplog.text


def test_an_answer_that_is_json_stays_text(tmp_path):
    texts = ['{"role": "pilot"}', '[{"type": "fruit"}]', '{"choices": ["a"]}']
    file = saved(tmp_path, [{"input": "Q", "output": text} for text in texts])
    assert answers(file) == [assistant(text) for text in texts]


def test_subagents_and_compactions_begin_a_conversation(tmp_path):
    side = [event(f"s{at}", turn, isSidechain=True) for at, turn in enumerate([user("Sub"), assistant("B")])]
    after = [event("c1", user("So far")), event("c2", assistant("C"))]
    boundary = {"type": "system", "subtype": "compact_boundary", "sessionId": "s"}
    claude = saved(tmp_path, [*CLAUDE_CODE[:5], *side, *CLAUDE_CODE[5:], boundary, *after])
    assert [each.messages for each in read_prompts(claude)] == [
        tuple(CHAT[:3]),
        (user("Sub"),),
        (user("So far"),),
    ]

    meta = {"type": "session_meta", "payload": {"base_instructions": {"text": "Code."}}}
    compacted = {"type": "compacted", "payload": {"message": "So far"}}
    codex = saved(tmp_path, [meta, *CODEX[1:], compacted, item(assistant("C"))])
    assert read_prompts(codex)[1].messages == ({"role": "system", "content": "Code."}, user("So far"))
    assert len(answers(codex)) == 3


def test_a_resumed_session_adds_only_its_new_answers(tmp_path):
    saved(tmp_path, CLAUDE_CODE, "first.jsonl")
    saved(tmp_path, CLAUDE_CODE, "opened.jsonl")
    saved(
        tmp_path, [*CLAUDE_CODE, event("u3", user("More")), event("a10", assistant("New"))], "resumed.jsonl"
    )
    assert answers(PromptFile(tmp_path)) == [CHAT[1], CHAT[3], assistant("New")]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(0, 5), min_size=1, unique=True), st.integers(1, 6), st.booleans())
def test_an_answer_counts_once_in_any_order_and_window_of_calls(tmp_path_factory, calls, window, is_beside):
    turns = [turn for number in range(6) for turn in (user(f"Q{number}"), assistant(f"A{number}"))]
    records, expected = [], set()
    for call in calls:
        first = max(0, call + 1 - window)
        sent, answer = turns[2 * first : 2 * call + 1], assistant(f"<think>Hm.</think>A{call}")
        records.append({"messages": sent, "response": answer} if is_beside else [*sent, answer])
        expected |= {call} if is_beside else set(range(first, call + 1))
    found = answers(saved(tmp_path_factory.getbasetemp(), records))
    assert sorted(int(answer["content"][-1]) for answer in found) == sorted(expected)
