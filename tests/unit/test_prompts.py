"""Prompt files, in the forms that people have them."""

import csv
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.errors import UsageError
from draftlane.tuning.prompts import BUILT_IN, PromptFile, read_prompts

FIRST, SECOND = 'Say "café", twice; then stop.', "二つ目\u2028の質問"


def user(text):
    return {"role": "user", "content": text}


def jsonl(record):
    return "".join(json.dumps(record(text), ensure_ascii=False) + "\n" for text in (FIRST, SECOND))


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def sharegpt(text):
    return {"id": 1, "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Sure."}]}


ROWS = [("id", "Prompt"), (1, FIRST), (2, SECOND)]
FILES = {
    "prompt.jsonl": jsonl(lambda text: {"prompt": text, "answer": "x"}),
    "messages.jsonl": jsonl(lambda text: {"messages": [user(text), {"role": "assistant", "content": "x"}]}),
    "parts.jsonl": jsonl(lambda text: {"messages": [user([{"type": "text", "text": text}])]}),
    "bare-conversations.jsonl": jsonl(lambda text: [user(text)]),
    "strings.jsonl": jsonl(str),
    "mt-bench.jsonl": jsonl(lambda text: {"question_id": 81, "turns": [text, "Now shorter."]}),
    "batch.jsonl": jsonl(lambda text: {"url": "/v1/chat/completions", "body": {"messages": [user(text)]}}),
    "responses-batch.jsonl": jsonl(lambda text: {"url": "/v1/responses", "body": {"input": text}}),
    "lines-named.json": jsonl(lambda text: {"prompt": text}),
    "no-suffix": jsonl(lambda text: {"question": text}),
    "sharegpt.json": json.dumps([sharegpt(FIRST), sharegpt(SECOND)], indent=2),
    "strings.json": json.dumps([FIRST, SECOND]),
    "wrapped.json": json.dumps({"name": "mine", "prompts": [FIRST, {"prompt": SECOND}]}),
    "from-jq.jsonl": "\n".join(json.dumps({"prompt": text}, indent=2) for text in (FIRST, SECOND)),
    "commas.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, delimiter=";"),
    "tabs.tsv": table(ROWS, delimiter="\t"),
    "titled.csv": "Our prompts,\n,\n" + table(ROWS) + ",\n",
    "table.txt": table(ROWS),
    "one-column.csv": table([("prompt",), (FIRST,), (SECOND,)]),
    "one-unquoted-column.csv": f"prompt\n{FIRST}\n{SECOND}\n",
    "messages.csv": table([("messages",), *([json.dumps([user(text)])] for text in (FIRST, SECOND))]),
    "plain.txt": f"{FIRST}\n{SECOND}",
}
SAVED = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n \n").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, content, **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(PromptFile(folder / name, **options))

    return read


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_prompts_however_it_was_saved(read, name):
    for how, save in SAVED.items():
        assert [p.messages for p in read(name, save(FILES[name]))] == [(user(FIRST),), (user(SECOND),)], how


def test_a_conversation_is_kept_up_to_its_last_question(read):
    turns = [("system", "Be brief."), ("human", "Hi"), ("gpt", "Hello"), (" Human ", "Why?"), ("gpt", "So.")]
    [prompt] = read("a.json", json.dumps({"conversations": [{"from": a, "value": b} for a, b in turns]}))
    assert [message["role"] for message in prompt.messages] == ["system", "user", "assistant", "user"]


def test_what_else_shapes_a_prompt(read, caplog):
    alpaca, chat, raw = read(
        "a.jsonl",
        '{"instruction": "Translate.", "input": "Hallo", "category": "de"}\n'
        '{"system": "Be brief.", "prompt": "Hi"}\n'
        '{"url": "/v1/completions", "body": {"prompt": "Once", "max_tokens": 9}}\n',
    )
    assert (alpaca.messages, alpaca.raw) == ((user("Translate.\n\nHallo"),), False)
    assert chat.messages == (system("Be brief."), user("Hi"))
    assert (raw.messages, raw.raw, raw.place) == ((user("Once"),), True, "line 3")
    assert "Left out of the prompts: `max_tokens`." in caplog.text


def system(text):
    return {"role": "system", "content": text}


LOG = {"query": "api-version=2", "request": {"system": "Be brief.", "messages": [user("Why?")]}}


@pytest.mark.parametrize(
    ("record", "field", "messages", "left_out"),
    [
        ({"instruction": "Who?", "context": "Ann.", "category": "qa"}, None, [user("Who?\n\nAnn.")], None),
        ({"id": "a", "system_prompt": "Hm.", "question": "Why?"}, None, [system("Hm."), user("Why?")], None),
        ({"question": "Who?", "context": "Ann.", "score": 3}, None, [user("Who?")], "`context`."),
        ({"prompt": ["a", "b"]}, None, [user("a")], "all but the first item of `prompt`."),
        ({"data": ["Why?", "So."]}, "data", [user("Why?")], "all but the first item of `data`."),
        (LOG, None, [user("api-version=2")], "`request`. --prompt-field"),
        (LOG, "request", [system("Be brief."), user("Why?")], "`query`."),
        (LOG, "Request.messages", [system("Be brief."), user("Why?")], "`query`."),
        ({"query": "a=b", "body": {"input": "Why?"}}, "body.input", [user("Why?")], "`query`."),
        ({"prompt": "Why?", "tools": "a hammer"}, None, [user("Why?")], "`tools`."),
    ],
)
def test_text_is_read_or_else_named(read, caplog, record, field, messages, left_out):
    assert [list(prompt.messages) for prompt in read("a.jsonl", json.dumps(record), field=field)] == [
        messages
    ]
    if left_out:
        assert f"Left out of the prompts: {left_out}" in caplog.text
    else:
        assert caplog.text == ""


def test_the_prompt_field_settles_a_table_and_is_never_ignored(read):
    rows = "id,kind,Body\n1,question,Why?\n2,remark,So."
    assert [prompt.messages for prompt in read("a.csv", rows, field="body")] == [
        (user("Why?"),),
        (user("So."),),
    ]
    for name, content in (("a.csv", rows), ("a.txt", "Why?"), ("a.jsonl", '{"prompt": "Why?"}')):
        with pytest.raises(UsageError, match="`bdy`"):
            read(name, content, field="bdy")


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "Ours\nquestion\nWhy?", "The header is line 2, and the text above it is left out"),
        ("a.json", '{"system": "Hm.", "prompts": ["Why?"]}', "outside the list of records: `system`"),
        ("a.toml", "Why?", ".toml is not a known format"),
    ],
)
def test_a_doubtful_reading_is_announced(read, caplog, name, content, warning):
    assert [prompt.messages for prompt in read(name, content)] == [(user("Why?"),)]
    assert warning in caplog.text


def test_records_with_nothing_to_answer_are_skipped_and_counted(read, caplog):
    answer_only = {"conversations": [{"from": "gpt", "value": "Sure."}]}
    records = [sharegpt("a"), {"id": 2, "conversations": []}, answer_only, sharegpt("b"), sharegpt(None)]
    assert [prompt.messages for prompt in read("a.json", json.dumps(records))] == [(user("a"),), (user("b"),)]
    assert "Skipped 3 of 5 records" in caplog.text
    assert "record 2, line 1; record 3, line 1; record 5, line 1." in caplog.text
    assert len(read("a.csv", "id,prompt\n1,a\n2")) == 1
    assert "Skipped 1 of 2 records, which have no user's text to answer: line 3." in caplog.text
    assert len(read("a.jsonl", '{"question": [[]]}\n{"question": "a"}')) == 1


AREA = {"name": "math_area", "description": "Of a square.", "parameters": {"type": "dict"}}


@pytest.mark.parametrize(
    "record",
    [
        {"id": "simple_0", "question": [[user("Why?")]], "function": [AREA | {"name": "math.area"}]},
        {"messages": [user("Why?")], "tools": [{"type": "function", "function": AREA}]},
        {"input": "Why?", "tools": [{"type": "function", **AREA}]},
        sharegpt("Why?") | {"tools": json.dumps([AREA])},
    ],
)
def test_tools_are_part_of_the_prompt(read, caplog, record):
    [prompt] = read("a.jsonl", json.dumps(record))
    assert (prompt.messages, prompt.tools) == ((user("Why?"),), ({"type": "function", "function": AREA},))
    assert caplog.text == ""
    assert read("a.jsonl", json.dumps(record), raw=True)[0].tools == ()
    assert "Left out" in caplog.text


@pytest.mark.parametrize(
    "line", ["[INST] Hello [/INST]", "{name} says hello", "Fix grammar, input, and tone"]
)
def test_text_is_not_mistaken_for_json_or_a_table(read, line):
    assert [prompt.messages for prompt in read("a.txt", f"{line}\nNext\n")] == [
        (user(line),),
        (user("Next"),),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n{"prompt": "c"}', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\r\n{"promt": "b"}', "line 2: no prompt here, only promt"),
        ("a.jsonl", '{"prompt": " "}', "holds no prompts. Skipped 1 of 1 records"),
        ("a.jsonl", '{"prompt": [1, 2]}', "`prompt` must be text or a list of messages"),
        ("a.jsonl", '{"messages": "Hi"}', "`messages` must be a list of messages"),
        ("a.jsonl", '{"messages": [{"role": "usr", "content": "a"}]}', "the role 'usr'"),
        ("a.jsonl", '{"messages": [{"role": "system", "content": "a"}]}', "no user's text to answer: line 1"),
        ("a.jsonl", json.dumps({"messages": [user([{"type": "image_url"}])]}), "only text is supported"),
        ("a.jsonl", r'{"prompt": "\ud83d"}', "half of a surrogate pair"),
        ("a.json", '[\n {"prompt": "a"},\n\n {"id": 2}\n]', "line 4: no prompt here"),
        ("a.json", '[\n "a",\n "b"\n "c"]', "line 4: not valid JSON"),
        ("a.json", '{"prompts": ["a", 7]}', "record 2: "),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="nested"),
        pytest.param("a.jsonl", '{"id": ' + "1" * 5000 + "}", "too many digits", id="digits"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,Hello, world', "line 4: more cells than the header's 2"),
        ("a.csv", 'id,prompt\n1,"open\n2,b', "line 2: bad quoting"),
        ("a.csv", "id,kind,body\n1,question,Why?\n2,remark,So.", "line 1: this looks like the header"),
        ("a.jsonl", '{"id": 0, "data": ["Why?", "So."]}\n' * 2, "give --prompt-field data"),
        ("a.jsonl", '{"messages": [{"role": "user", "text": "a"}]}', "no `content`, only role, text"),
        ("a.yaml", "prompts:\n  - Why?\n", "YAML is not read"),
        ("a.txt", "Why?".encode("utf-16-le"), "not UTF-8 text"),
        ("a.csv", "id,name\n1,a", "no header names a `prompt` column"),
        ("a.csv", "prompt,prompt\na,b", "two columns are named `prompt`"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2: the file is not UTF-8"),
        ("a.parquet", b"PAR1\x15\x00\x15\x9c", "or Parquet first"),
        ("a.txt", " \n", "holds no prompts"),
        ("a.json", "[]", "holds no prompts"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, name, content, message):
    with pytest.raises(UsageError) as refusal:
        read(name, content)
    assert name in str(refusal.value)
    assert message in str(refusal.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.jsonl: No such file"):
        read_prompts(PromptFile(tmp_path / "absent.jsonl"))


def test_the_built_in_prompts_are_readable():
    assert len(read_prompts(PromptFile(BUILT_IN))) == 12


seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.text('ab ,;"\t|\n{é').map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table_and_json(read, texts, delimiter):
    expected = [(user(text),) for text in texts]
    rows = table([("id", "prompt"), *enumerate(texts)], delimiter=delimiter)
    assert [prompt.messages for prompt in read("a.csv", rows)] == expected
    assert [prompt.messages for prompt in read("a.json", json.dumps(texts, indent=1))] == expected


KEYS = st.sampled_from(
    ["prompt", "messages", "turns", "body", "role", "content", "system", "url", "data", "tools"]
)
VALUES = st.recursive(
    st.sampled_from([None, 1, "", "user"]), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@seeded
@given(VALUES.map(json.dumps) | st.text('a,"\n[{').map("prompt,turns\n".__add__) | st.binary())
def test_no_file_crashes_the_reader(read, content):
    for name in ("a.json", "a.csv", "a.txt"):
        with suppress(UsageError):
            assert read(name, content)
        with suppress(UsageError):
            assert read(name, content, field="data.prompt")
