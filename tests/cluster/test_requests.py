"""What real clients send: one frontend, with three simulated models.

`mirror` answers with its prompt, so a test can read what the chat template was given.
"""

import html
import re

import pytest

from tests.support.api import CHAT, COMPLETIONS, answer, post, say, user
from tests.support.metrics import Scrape
from tests.support.processes import Cluster
from tests.support.reasoner import BOS_ID, write_reasoner
from tests.support.replies import (
    CONVERSATIONS,
    COUNT_TOKENS,
    MESSAGES,
    RESPONSES,
    SAVE,
    SCHEMA,
    Reply,
    ask,
    send,
)

MIRROR = """<say>
{%- for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] -%}
[{{ m.role }}]{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}
{%- for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments | items | list }})
{%- endfor %}
{%- endfor %}
{%- for tool in tools or [] %}[offered]{{ tool.function.name }}{% endfor %}
{%- if enable_thinking is defined %}[thinking]{{ enable_thinking }}{% endif %}
{%- if reasoning_effort %}[effort]{{ reasoning_effort }}{% endif %}</say>"""
FORMAT = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}
CALL = '<tool_call>{"name": "save", "arguments": {"text": "milk"}}</tool_call>'

each_api = pytest.mark.parametrize("path", CONVERSATIONS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = write_reasoner(tmp_path_factory.mktemp("reasoner"))
    (folder / "mirror.jinja").write_text(MIRROR)
    quick = ("--engine", "sim", "--sim-step-ms", 0, "--depth", 7, "--served-model-name")
    hermes = ("--tool-call-parser", "hermes")
    with Cluster() as cluster:
        front = cluster.frontend()
        cluster.worker(*quick, "mirror", *hermes, "--chat-template", folder / "mirror.jinja", model=folder)
        cluster.worker(*quick, "thinker", *hermes, "--reasoning-parser", "qwen3", model=folder)
        cluster.worker(*quick, "bare", model=folder)
        cluster.wait_for_workers(front, 3)
        yield front


def rendered(front, path, turns, **fields):
    return html.unescape(ask(front, path, "mirror", turns, **fields).text)


def texts(kind, *words):
    return [{"type": kind, "text": word} for word in words]


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def ignored(front):
    samples = (each for each in Scrape(front).samples if each.name == "draftlane_ignored_fields_total")
    return {each.labels["field"]: each.value for each in samples}


# What agents send unasked


@each_api
def test_an_unknown_field_is_ignored_logged_once_and_counted(front, path):
    name = f"client_{path.rpartition('/')[2]}"
    for _ in range(2):
        assert rendered(front, path, "Hi", **{name: {"install": 1}}) == "[user]Hi"
    assert (ignored(front)[name], front.log.count(repr(name))) == (2, 1)


@each_api
def test_an_unknown_field_of_speculation_is_refused(front, path):
    body = {"input" if path == RESPONSES else "messages": user("Hi"), "speculation": {"enable": False}}
    status, _, refusal = post(front, path, model="bare", **body)
    assert (status, "speculation.enable" in refusal["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("path", "hosted"),
    [
        (CHAT, {"type": "web_search"}),
        (RESPONSES, {"type": "web_search", "external_web_access": False}),
        (RESPONSES, {"type": "image_generation", "output_format": "png"}),
        (RESPONSES, {"type": "file_search"}),
        (RESPONSES, {"type": "of_next_year"}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}),
    ],
)
def test_a_tool_that_only_a_vendor_can_run_is_left_out_and_counted(front, path, hosted):
    assert rendered(front, path, "Hi", tools=[hosted, SAVE[path]]) == "[user]Hi[offered]save"
    assert ask(front, path, "bare", say("Fine."), tools=[hosted]).text == "Fine."
    assert f"tools.{hosted['type']}" in ignored(front)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"include": ["reasoning.encrypted_content", "web_search_call.action.sources"]}),
        (RESPONSES, {"text": {"verbosity": "low"}, "reasoning": {"summary": "auto"}, "store": True}),
        (RESPONSES, {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}),
        (RESPONSES, {"stream_options": {"include_obfuscation": False}, "metadata": {"turn": "1"}}),
        (MESSAGES, {"tools": [], "tool_choice": {"type": "auto"}, "service_tier": "standard_only"}),
        (MESSAGES, {"metadata": {"user_id": "u"}, "output_config": {"task_budget": {"total": 9}}}),
        (CHAT, {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "verbosity": "low"}),
        (CHAT, {"tool_choice": "none", "top_logprobs": 0, "stop": None, "user": "u"}),
        (CHAT, {"cache_salt": "team/ann@example.com", "store": True, "prompt_cache_retention": "24h"}),
        (CHAT, {"guided_whitespace_pattern": " ?", "response_format": FORMAT}),
        (CHAT, {"guided_whitespace_pattern": " ?", "response_format": {"type": "json_object"}}),
        (CHAT, {"top_logprobs": 2}),
    ],
)
def test_settings_that_ask_for_nothing_are_accepted(front, path, fields):
    assert rendered(front, path, "Hi", **fields) == "[user]Hi"


@pytest.mark.parametrize("fields", [{"guided_regex": "a"}, {"structured_outputs": {"json": "{}"}}])
def test_a_constraint_is_routed_as_structured_however_it_is_spelled(front, fields):
    _, headers, _ = post(front, CHAT, model="bare", messages=user("Hi"), max_tokens=1, **fields)
    assert "kind=short+structured" in headers["x-draftlane-route"]


# What reaches the template


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_developers_message_is_a_system_message(front, path):
    turns = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, *user("C")]
    assert rendered(front, path, turns) == "[system]A\n\nB[user]C"


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
@pytest.mark.parametrize("role", ["function", "critic"])
def test_a_role_that_the_template_would_drop_is_refused(front, path, role):
    turns = [*user("Hi"), {"role": role, "name": "f", "content": "Lost?"}]
    status, _, refusal = post(front, path, model="mirror", messages=turns)
    assert (status, refusal["error"]["param"]) == (400, "messages.1.role")
    assert post(front, path, model="bare", messages=turns, max_tokens=1)[0] == 200


FUNCTION_CALL = {"type": "function_call", "call_id": "1", "name": "save", "arguments": "{}"}
TOOL_USE = {"type": "tool_use", "id": "1", "name": "save", "input": {}}


@pytest.mark.parametrize(
    ("path", "turns", "fields"),
    [
        (CHAT, user(texts("text", "12", "34")), {}),
        (MESSAGES, user(texts("text", "12", "34")), {}),
        (MESSAGES, user("Hi"), {"system": texts("text", "x-anthropic-billing-header: 1", "12", "34")}),
        (MESSAGES, [{"role": "system", "content": texts("text", "12", "34")}, *user("Hi")], {}),
        (MESSAGES, [assistant(texts("text", "12", "34")), *user("Hi")], {}),
        (
            MESSAGES,
            user([{"type": "tool_result", "tool_use_id": "1", "content": texts("text", "12", "34")}]),
            {},
        ),
        (RESPONSES, user(texts("input_text", "12", "34")), {}),
        (RESPONSES, [assistant(texts("output_text", "12", "34")), *user("Hi")], {}),
        (RESPONSES, [assistant(texts("output_text", "12", "34"), type="message"), *user("Hi")], {}),
        (RESPONSES, [{"type": "reasoning", "summary": texts("summary_text", "12", "34")}, *user("Hi")], {}),
        (
            RESPONSES,
            [
                FUNCTION_CALL,
                {"type": "function_call_output", "call_id": "1", "output": texts("input_text", "12", "34")},
            ],
            {},
        ),
    ],
)
def test_adjacent_texts_are_all_kept_each_on_its_line(front, path, turns, fields):
    assert re.search(r"[\](]12\n34($|[\[)])", rendered(front, path, turns, **fields))


@pytest.mark.parametrize("arguments", ['{"text": "buy mi', "", "null", "[1]"])
def test_a_broken_call_in_the_history_blocks_no_later_turn(front, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "save", "arguments": arguments}}
    histories = {
        CHAT: [assistant(None, tool_calls=[call]), {"role": "tool", "tool_call_id": "1", "content": "No."}],
        RESPONSES: [
            FUNCTION_CALL | {"arguments": arguments},
            {"type": "function_call_output", "call_id": "1", "output": "No."},
        ],
    }
    for path, turns in histories.items():
        assert rendered(front, path, turns) == "[assistant]save([])[tool]No."


THINKING = {"type": "thinking", "thinking": "Why."}
REASONING = {"type": "reasoning", "content": texts("reasoning_text", "Why.")}
SEARCH = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "1", "content": []}


@pytest.mark.parametrize(
    ("path", "replayed"),
    [
        (CHAT, [assistant("Hi.", reasoning="Why.", reasoning_content="Why.")]),
        (CHAT, [assistant("Hi.", reasoning_content="Why.", tool_calls=[], refusal=None, annotations=[])]),
        (CHAT, [assistant("Hi.", reasoning="Why.", tool_calls=None, function_call=None, audio=None)]),
        (MESSAGES, [assistant([THINKING, *texts("text", "Hi.")])]),
        (
            MESSAGES,
            [assistant([THINKING, {"type": "redacted_thinking", "data": "x"}, *texts("text", "Hi.")])],
        ),
        (
            MESSAGES,
            [assistant([THINKING, SEARCH, FOUND, {"type": "text", "text": "Hi.", "citations": None}])],
        ),
        (RESPONSES, [REASONING, assistant("Hi.")]),
        (
            RESPONSES,
            [REASONING | {"summary": [], "encrypted_content": "x"}, assistant("Hi.", type="message")],
        ),
        (RESPONSES, [REASONING, {"type": "web_search_call", "status": "completed"}, assistant("Hi.")]),
        (RESPONSES, [{"type": "reasoning", "summary": [], "content": None}, REASONING, assistant("Hi.")]),
        (RESPONSES, [REASONING, assistant([{"type": "refusal", "refusal": "Hi."}], type="message")]),
    ],
)
def test_what_clients_replay_is_rendered(front, path, replayed):
    assert rendered(front, path, [*user("A"), *replayed, *user("B")]) == "[user]A[assistant](Why.)Hi.[user]B"


@pytest.mark.parametrize(
    "call",
    [
        {"function": {"name": "save", "arguments": '{"a": 1}'}},
        {"id": "1", "type": "function", "index": 0, "function": {"name": "save", "arguments": {"a": 1}}},
    ],
)
def test_a_call_is_replayed_as_other_servers_gave_it(front, call):
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]
    assert rendered(front, CHAT, turns) == "[assistant]save([('a', 1)])[tool]Done."


@pytest.mark.parametrize(
    ("path", "fields", "seen"),
    [
        (MESSAGES, {"thinking": {"type": "disabled"}}, "[thinking]False"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 16}}, "[thinking]True"),
        (MESSAGES, {"thinking": {"type": "adaptive"}}, "[thinking]True"),
        (MESSAGES, {"output_config": {"effort": "low"}}, "[effort]low"),
        (RESPONSES, {"reasoning": {"effort": "low"}}, "[effort]low"),
        (CHAT, {"reasoning_effort": "low"}, "[effort]low"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "[thinking]False"),
    ],
)
def test_thinking_controls_reach_the_template(front, path, fields, seen):
    assert seen in rendered(front, path, "Hi", **fields)


# Tokens


def tokens(front, model="bare", **fields):
    return answer(front, "/tokenize", model=model, **fields)["tokens"]


def test_a_text_prompt_gets_the_tokenizers_bos_and_no_other_does(front):
    def used(**fields):
        return answer(front, COMPLETIONS, model="bare", max_tokens=1, **fields)["usage"]["prompt_tokens"]

    bos, *words = tokens(front, prompt="hello there")
    assert (bos, len(words)) == (BOS_ID, 2)
    assert [used(prompt="hello there"), used(prompt=["hello there"] * 2), used(prompt=words)] == [3, 6, 2]
    assert used(prompt="hello there", add_special_tokens=False) == 2
    assert tokens(front, messages=user("Hi"))[:2] != [BOS_ID, BOS_ID]
    assert answer(front, "/detokenize", model="bare", tokens=words)["prompt"] == "hello there"


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        ("/detokenize", {"tokens": [1] * (2**19 + 1)}, "may have 524288"),
        (COMPLETIONS, {"prompt": [1000] * 4000, "prompt_logprobs": 20}, "--max-prompt-logprobs"),
    ],
    ids=["ids", "logprobs"],
)
def test_a_request_whose_answer_would_stall_other_streams_is_refused(front, path, fields, named):
    status, _, refusal = post(front, path, model="bare", **fields)
    assert (status, named in refusal["error"]["message"]) == (400, True), refusal


@pytest.mark.parametrize(
    "text", ["1234567890 " * 10, "日本語のテキスト", "word " * 9000], ids=["digits", "kanji", "long"]
)
def test_count_tokens_is_the_tokenizers_count_even_past_the_context(front, text):
    counted = answer(front, COUNT_TOKENS, model="bare", messages=user(text))["input_tokens"]
    assert counted == len(tokens(front, messages=user(text)))


def test_a_streamed_message_starts_with_its_true_count(front):
    fields = {"system": "Be brief.", "tools": [SAVE[MESSAGES]], "thinking": {"type": "disabled"}}
    start, *_ = send(front, MESSAGES, "mirror", "1234567890", stream=True, **fields)
    (count,) = send(front, COUNT_TOKENS, "mirror", "1234567890", **fields)
    assert start["message"]["usage"]["input_tokens"] == count["input_tokens"]


@pytest.mark.parametrize("begun", ["one, two,", texts("text", "one, two,"), "one, two, "])
def test_a_last_assistant_turn_of_a_message_is_continued(front, begun):
    turns = [*user("Count."), assistant(begun)]
    expected = len(tokens(front, messages=turns, continue_final_message=True, add_generation_prompt=False))
    assert expected < len(tokens(front, messages=turns))
    assert send(front, MESSAGES, "bare", turns, max_tokens=1)[0]["usage"]["input_tokens"] == expected
    assert send(front, COUNT_TOKENS, "bare", turns)[0]["input_tokens"] == expected


@streamed_or_not
def test_what_continues_an_answer_is_no_reasoning(front, stream):
    turns = [*user(say(" three.")), assistant("one, two,")]
    assert ask(front, MESSAGES, "thinker", turns, stream=stream) == Reply(" three.")


def test_echo_repeats_the_prompt_and_scores_it(front):
    fields = {"prompt": "hello there", "echo": True, "logprobs": 1, "max_tokens": 0}
    (choice,) = answer(front, COMPLETIONS, model="bare", **fields)["choices"]
    first, *scores = choice["logprobs"]["token_logprobs"]
    assert (choice["text"], first, [score <= 0 for score in scores]) == ("hello there", None, [True, True])


@streamed_or_not
@pytest.mark.parametrize("asked", [None, 0, 2])
def test_logprobs_spell_the_answer_in_bytes_with_as_many_others_as_were_asked_for(front, stream, asked):
    events = send(front, CHAT, "bare", say("a 😀 日本"), logprobs=True, top_logprobs=asked, stream=stream)
    logprobs = [event["choices"][0].get("logprobs") or {"content": []} for event in events]
    *entries, _end = [entry for each in logprobs for entry in each["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "a 😀 日本"
    assert {len(entry["top_logprobs"]) for entry in entries} == {asked or 0}


def test_logprobs_of_a_response_spell_it_in_bytes(front):
    fields = {"include": ["message.output_text.logprobs"], "top_logprobs": 1}
    (response,) = send(front, RESPONSES, "bare", say("a 😀"), **fields)
    *entries, _end = response["output"][0]["content"][0]["logprobs"]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == "a 😀"


# What the parsers make of an answer


@each_api
@streamed_or_not
def test_reasoning_text_and_a_call_come_apart(front, path, stream):
    reply = ask(
        front, path, "thinker", say(f"<think>Easy.</think>Saving.{CALL}"), tools=[SAVE[path]], stream=stream
    )
    assert reply == Reply("Saving.", "Easy.", ('{"text": "milk"}',))


@each_api
@streamed_or_not
@pytest.mark.parametrize(
    "text",
    [
        "It opens with <think> and then reasons.",
        "Calls begin with <tool_call> and hold JSON.",
        'Saving. <tool_call>{"name": save}</tool_call>',
        "It ends in <tool",
    ],
)
@pytest.mark.parametrize("has_tools", [True, False], ids=["tools", "none"])
def test_a_parsers_mark_in_an_answer_is_text(front, path, stream, text, has_tools):
    tools = [SAVE[path]] if has_tools else []
    reply = ask(front, path, "thinker", say(f"<think>Easy.</think>{text}"), tools=tools, stream=stream)
    assert reply == Reply(text, "Easy.")


@each_api
@streamed_or_not
def test_an_answer_that_does_not_think_is_no_reasoning(front, path, stream):
    reply = ask(front, path, "thinker", say(f"Saving.{CALL}"), tools=[SAVE[path]], stream=stream)
    assert reply == Reply("Saving.", "", ('{"text": "milk"}',))


@streamed_or_not
def test_thinking_that_the_prompt_has_opened_goes_on(front, stream):
    turns = [*user(say("Easy.</think>Yes.")), assistant("<think>")]
    reply = ask(front, CHAT, "thinker", turns, continue_final_message=True, stream=stream)
    assert reply == Reply("Yes.", "Easy.")


@streamed_or_not
@pytest.mark.parametrize("drafts", [True, False])
def test_reasoning_tokens_are_counted_however_many_a_step_brings(front, stream, drafts):
    prompt = say("<think>one two three four</think>Yes it is so.")
    fields = {"stream": stream, "stream_options": {"include_usage": True}, "speculation": {"enabled": drafts}}
    chat, response = (send(front, path, "thinker", prompt, **fields)[-1] for path in (CHAT, RESPONSES))
    assert chat["usage"]["completion_tokens_details"]["reasoning_tokens"] == 4
    assert response.get("response", response)["usage"]["output_tokens_details"]["reasoning_tokens"] == 4


FORCED = {
    CHAT: {"type": "function", "function": {"name": "save"}},
    RESPONSES: {"type": "function", "name": "save"},
    MESSAGES: {"type": "tool", "name": "save"},
}


@each_api
@streamed_or_not
def test_a_call_can_be_forced_without_a_parser(front, path, stream):
    fields = {"tools": [SAVE[path]], "tool_choice": FORCED[path], "stream": stream}
    assert ask(front, path, "bare", say('{"text": "milk"}'), **fields).calls == ('{"text": "milk"}',)


@streamed_or_not
def test_some_call_can_be_required_without_a_parser(front, stream):
    calls = say('[{"name": "save", "parameters": {"text": "milk"}}]')
    reply = ask(front, CHAT, "bare", calls, tools=[SAVE[CHAT]], tool_choice="required", stream=stream)
    assert reply.calls == ('{"text": "milk"}',)


def test_a_message_whose_call_is_cut_short_says_so(front):
    fields = {"tools": [SAVE[MESSAGES]], "tool_choice": FORCED[MESSAGES], "max_tokens": 4}
    (message,) = send(front, MESSAGES, "bare", say('{"text": "buy some milk"}'), **fields)
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})


# What is not served


@pytest.mark.parametrize(
    "route",
    [
        "sleep",
        "pause",
        "reset_prefix_cache",
        "start_profile",
        "collective_rpc",
        "update_weights",
        "scale_elastic_ep",
        "v1/load_lora_adapter",
        "inference/v1/generate",
        "invocations",
        "v1/embeddings",
        "v1/responses/1/cancel",
    ],
)
def test_vllms_other_routes_are_not_there(front, route):
    status, _, refusal = post(front, f"/{route}", model="bare")
    assert (status, CHAT in refusal["error"]["message"]) == (404, True)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
        (CHAT, {"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        (CHAT, {"vllm_xargs": {"kv_transfer_params": "x"}}, "kv_transfer_params"),
        (
            CHAT,
            {"messages": user([{"type": "text", "text": "", "uuid": "1", "audio_url": "data:,"}])},
            "neither text nor",
        ),
        (CHAT, {"guided_choice": []}, "choice"),
        (CHAT, {"guided_json": "null"}, "must be a JSON object"),
        (CHAT, {"structured_outputs": {"json": "[" * 5000 + "]" * 5000}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"structural_tag": "{"}}, "structured_outputs.structural_tag"),
        (RESPONSES, {"structured_outputs": {"choice": []}}, "choice"),
        (RESPONSES, {"previous_response_id": "1"}, "not stored"),
        (RESPONSES, {"conversation": "1"}, "not stored"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(front, path, fields, named):
    body = {"model": "bare", "input" if path == RESPONSES else "messages": user("Hi")} | fields
    status, _, refusal = post(front, path, **body)
    assert (status, named in refusal["error"]["message"]) == (400, True), refusal
