"""Prompt files, in the forms that people have them."""

import csv
import gzip
import io
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.errors import UsageError
from draftlane.tuning.prompts import BUILT_IN, PromptFile, read_prompts, read_transcripts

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
    "gzip": lambda text: gzip.compress(text.encode()),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: f"\n{text}\n".replace("\n", "\n \n").encode(),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prompts")

    def read(name, content, reader=read_prompts, **options):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(PromptFile(folder / name, **options))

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
    assert "prompt's): `max_tokens`." in caplog.text


def system(text):
    return {"role": "system", "content": text}


LOG = {"query": "api-version=2", "request": {"system": "Be brief.", "messages": [user("Why?")]}}


@pytest.mark.parametrize(
    ("record", "field", "messages", "left_out"),
    [
        ({"instruction": "Who?", "context": "Ann.", "category": "qa"}, None, [user("Who?\n\nAnn.")], None),
        ({"id": "a", "system_prompt": "Hm.", "question": "Why?"}, None, [system("Hm."), user("Why?")], None),
        ({"question": "Who?", "context": "Ann.", "score": 3}, None, [user("Who?")], "`context`."),
        ({"prompt": ["a", "b"]}, None, [user("a")], "all but the first item of `prompt`: line 1"),
        ({"data": ["Why?", "So."]}, "data", [user("Why?")], "all but the first item of `data`: line 1"),
        (LOG, None, [system("Be brief."), user("Why?")], "`query`."),
        (LOG, "query", [system("Be brief."), user("api-version=2")], "`messages`."),
        ({"instruction": "Fix.", "input": '{"text": 1}'}, None, [user('Fix.\n\n{"text": 1}')], None),
        ({"input": '{"args": [1]}'}, None, [user('{"args": [1]}')], "Took the JSON in `input`"),
        ({"prompt": "a\ud83d"}, None, [user("a")], "half of a surrogate pair"),
        (
            {"messages": [user(["a", {"type": "image_url"}])]},
            None,
            [user("a")],
            "'image_url': line 1, turn 1",
        ),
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
        assert left_out in caplog.text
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
        ("a.csv", "Ours\nquestion\nWhy?", "Left out the text above the header: line 1"),
        (
            "a.json",
            '{"system": "Hm.", "prompts": ["Why?"]}',
            "Left out these fields (--prompt-field chooses the prompt's): `system`",
        ),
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
    assert "to answer): record 2 from line 1; record 3 from line 1; record 5 from line 1." in caplog.text
    assert len(read("a.csv", "id,prompt\n1,a\n2")) == 1
    assert "Skipped a record (it has no user's text to answer): line 3." in caplog.text
    assert len(read("a.jsonl", '{"question": [[]]}\n{"question": "a"}')) == 1


AREA = {"name": "math_area", "description": "Of a square.", "parameters": {"type": "dict"}}


@pytest.mark.parametrize(
    "record",
    [
        {"id": "simple_0", "question": [[user("Why?")]], "function": [AREA | {"name": "math.area"}]},
        {"messages": [user("Why?")], "tools": [{"type": "function", "function": AREA}]},
        {"input": {"messages": [user("Why?")], "tools": [AREA]}},
        {"messages": [user("Why?")], "model_parameters": {"tools": [AREA]}},
        {
            "messages": [user("Why?")],
            "tools": [{"name": "math_area", "description": "Of a square.", "input_schema": {"type": "dict"}}],
        },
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
    "line",
    [
        "[INST] Hello [/INST]",
        "{name} says hello",
        "Fix grammar, input, and tone",
        '{"a": 1} is what format?',
        '{"a": 1}',
        '["a", "b"] sorted',
    ],
)
def test_text_is_not_mistaken_for_json_or_a_table(read, line):
    assert [prompt.messages for prompt in read("a.txt", f"{line}\nNext\n")] == [
        (user(line),),
        (user("Next"),),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": " "}', "holds no prompts. Skipped a record (it has no user's text"),
        ("a.json", '[\n "a",\n "b"\n "c"]', "not valid JSON: Expecting ',' delimiter: line 4"),
        pytest.param("a.json", "[" * 100_000, "not valid JSON", id="nested"),
        pytest.param("a.jsonl", '{"id": ' + "1" * 5000 + "}", "digits", id="digits"),
        pytest.param("a.jsonl.gz", gzip.compress(b'"a"')[:-9], "Compressed file ended", id="gzip"),
        ("a.csv", 'id,prompt\n1,"open\n2,b', "line 2: bad quoting"),
        ("a.csv", "id,kind,body\n1,question,Why?\n2,remark,So.", "line 1: this looks like the header"),
        ("a.jsonl", '{"id": 0, "data": ["Why?", "So."]}\n' * 2, "give --prompt-field data"),
        ("a.jsonl", '{"version": 2, "request": {"prompt": "a"}}', "is a recording of version 2"),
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


@pytest.mark.parametrize(
    ("odd", "warning"),
    [
        ('{"prompt": "b"', "not valid JSON"),
        ('{"promt": "b"}', "no prompt here, only promt"),
        ('{"prompt": [1, 2]}', "`prompt` must be text or a list of messages"),
        ('{"messages": ["a", "b"]}', "`messages` must be text or a list of messages"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "the role 'usr'"),
        ('{"messages": [{"role": "system", "content": "a"}]}', "no user's text"),
        (json.dumps({"messages": [user("redacted-by-litellm")]}), "redacted"),
        ("7", "must be text"),
    ],
)
def test_an_odd_record_is_skipped_and_named(read, caplog, odd, warning):
    prompts = read("a.jsonl", f'{{"prompt": "a"}}\n\n{odd}\n{{"prompt": "c"}}')
    assert [(each.place, each.messages) for each in prompts] == [
        ("line 1", (user("a"),)),
        ("line 4", (user("c"),)),
    ]
    assert warning in caplog.messages[0] and "line 3" in caplog.messages[0]


def test_a_cell_keeps_its_indentation_and_an_odd_row_is_named(read, caplog):
    prompts = read("a.csv", 'id,prompt\n1,"    return x\n"\n2,Hello, world\n3, padded  \n4,    pass\n')
    assert [prompt.messages for prompt in prompts] == [
        (user("    return x\n"),),
        (user("padded"),),
        (user("    pass"),),
    ]
    assert "more cells than the header's 2" in caplog.text and "line 4" in caplog.text


def test_files_and_folders_are_each_read_once(tmp_path, caplog):
    files = {
        "a.txt": b"A",
        "day/b.jsonl.gz": gzip.compress(b'"B"'),
        "day/c.jsonl": b'{"pro',
        "day/d.txt": b"D",
    }
    (tmp_path / "day").mkdir()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    prompts = read_prompts(PromptFile(tmp_path), PromptFile(tmp_path / "day/../a.txt"))
    assert [prompt.messages for prompt in prompts] == [(user("A"),), (user("B"),)]
    assert prompts[1].place == f"{tmp_path}/day/b.jsonl.gz, line 1"
    assert "c.jsonl" in caplog.text and "d.txt" in caplog.text


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.jsonl: No such file"):
        read_prompts(PromptFile(tmp_path / "absent.jsonl"))


def test_the_built_in_prompts_are_readable():
    assert len(read_prompts(PromptFile(BUILT_IN))) == 12


seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.lists(st.text('ab ,;"\t|\n{é').filter(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table_and_json(read, texts, delimiter):
    expected = [(user(text),) for text in texts]
    rows = table([("id", "prompt"), *enumerate(texts)], delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
    assert [prompt.messages for prompt in read("a.csv", rows)] == expected
    assert [prompt.messages for prompt in read("a.json", json.dumps(texts, indent=1))] == expected


KEYS = st.sampled_from(
    [
        "prompt",
        "messages",
        "turns",
        "body",
        "role",
        "content",
        "system",
        "data",
        "tools",
        "input",
        "response",
        "choices",
        "message",
        "type",
        "payload",
        "tool_calls",
        "function",
        "name",
        "id",
        "output",
        "call_id",
        "prediction",
        "metadata",
    ]
)
WORDS = [
    "user",
    "assistant",
    "tool",
    "tool_use",
    "tool_result",
    "reasoning",
    "response_item",
    "compacted",
    "session_meta",
]
VALUES = st.recursive(
    st.sampled_from([None, 1, "", *WORDS]), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)
RECORDS = st.builds(
    lambda turns, rest: {"messages": [user("a"), *turns]} | rest,
    st.lists(VALUES),
    st.dictionaries(KEYS, VALUES),
)


@seeded
@given((VALUES | RECORDS).map(json.dumps) | st.text('a,"\n[{').map("prompt,turns\n".__add__) | st.binary())
def test_no_file_crashes_the_reader(read, content):
    for name in ("a.json", "a.csv", "a.txt"):
        for options in ({}, {"field": "data.prompt"}, {"reader": read_transcripts}):
            with suppress(UsageError):
                assert read(name, content, **options)
