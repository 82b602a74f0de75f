"""`draftlane estimate`, with a tokenizer of single bytes."""

import json
import random
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from draftlane.errors import DraftlaneError, UsageError
from draftlane.tuning.estimate.replay import PRICES, Counts, NgramReplay, replay
from draftlane.tuning.estimate.run import estimate
from draftlane.tuning.estimate.tokenizer import ChatTokenizer, Turn
from draftlane.tuning.prompts import PromptFile, read_transcripts

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
NOISE = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz", k=400))
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a":1}'}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


@pytest.fixture
def model(tmp_path):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"chat_template": TEMPLATE, "eos_token": {"content": "$"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    return tmp_path


def saved(folder, *records):
    path = folder / "log.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return PromptFile(path)


def texts(model, record, template=None):
    """The prompt, answer and prediction of each turn."""
    decode = Tokenizer.from_file(str(model / "tokenizer.json")).decode
    [conversation] = read_transcripts(saved(model, record))
    turns = ChatTokenizer(str(model), template).turns(conversation)
    return [(decode(turn.prompt), decode(turn.answer), decode(turn.prediction)) for turn in turns]


def speedup(model, *records, memory_bytes=1 << 20):
    return estimate(str(model), [saved(model, *records)], memory_bytes).loads[0].speedup


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [user("Q"), assistant("A"), user("R"), assistant("B")]},
        [
            user("Q"),
            assistant([{"type": "text", "text": "A"}]),
            user("R"),
            assistant("B"),
            user("unanswered"),
        ],
        {
            "conversations": [
                {"from": who, "value": said} for who, said in zip(["human", "gpt"] * 2, "QARB", strict=True)
            ]
        },
    ],
    ids=["OpenAI", "a bare list with parts", "ShareGPT"],
)
def test_each_answer_is_a_request(model, record):
    assert texts(model, record) == [
        ("[user]Q$\n[assistant]", "A$", ""),
        ("[user]Q$\n[assistant]A$\n[user]R$\n[assistant]", "B$", ""),
    ]


def test_an_array_reads_as_json_lines_do(model):
    records = [{"messages": [user("Q"), assistant(answer)]} for answer in "AB"]
    (model / "log.json").write_text(json.dumps(records, indent=2))
    array, lines = read_transcripts(PromptFile(model / "log.json")), read_transcripts(saved(model, *records))
    assert [each.messages for each in array] == [each.messages for each in lines]


@pytest.mark.parametrize("content", ["old", [{"type": "text", "text": "o"}, {"type": "text", "text": "ld"}]])
def test_the_prediction_is_for_the_last_answer(model, content):
    record = {
        "messages": [user("Q"), assistant("A"), user("R"), assistant("B")],
        "prediction": {"type": "content", "content": content},
    }
    assert [prediction for _, _, prediction in texts(model, record)] == ["", "old"]


def test_tool_calls_take_the_templates_form_or_else_a_common_one(model):
    record = {"messages": [user("Q"), assistant(None, tool_calls=[CALL])], "tools": [{"name": "<add>"}]}
    calls = (
        "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments.a }}{% endfor %}"
    )
    template = "{{ tools[0].function | tojson }}" + TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}" + calls
    )
    assert texts(model, record, template) == [('{"name": "<add>"}[user]Q$\n[assistant]', "add1$", "")]
    assert texts(model, record)[0][1] == '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>$'


def test_thinking_counts_even_if_the_template_drops_it(model):
    template = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    assert texts(model, [user("Q"), assistant("<think>hm</think>A")], template)[0][1] == "<think>hm</think>A$"
    assert texts(model, [user("Q"), assistant("A", reasoning_content="hm")])[0][1] == "hm\nA$"


def test_the_memory_the_salt_and_the_prediction_all_count(model):
    record = {"messages": [user("Q"), assistant(NOISE)]}
    assert speedup(model, record, record) > 1.6
    assert speedup(model, record, record, memory_bytes=0) < 1.15
    for owner in ("cache_salt", "user", "tenant"):
        assert speedup(model, record | {owner: "a"}, record | {owner: "b"}) < 1.15
    assert speedup(model, record | {"prediction": {"type": "content", "content": NOISE}}) > 10


def test_a_recorded_answer_and_a_completion_are_replayed_as_they_were_written(model):
    record = {"arrived": 1.0, "response": {"choices": [{"text": " <think>hm</think>A "}]}}
    chat = record | {"path": "/v1/messages", "request": {"messages": [user("Q")]}}
    completion = record | {"path": "/v1/completions", "request": {"prompt": "Q"}}
    assert texts(model, chat) == [("[user]Q$\n[assistant]", " <think>hm</think>A ", "")]
    (model / "tokenizer_config.json").unlink()
    assert texts(model, completion) == [("Q", " <think>hm</think>A ", "")]


def test_what_the_template_refuses_is_skipped_and_named(model, caplog):
    template = "{{ raise_exception('no') if messages[0].content == 'odd' }}" + TEMPLATE
    path = saved(model, [user("odd"), assistant("AB")], [user("Q"), assistant("CD")])
    result = estimate(str(model), [path], 0, template)
    assert (result.conversations, result.answers) == (1, 1)
    assert "refuses (no); --chat-template FILE gives another: line 1." in caplog.text


def test_a_file_or_model_that_cannot_serve_is_named(model):
    with pytest.raises(UsageError, match=r"holds no answers.*`draftlane tune` takes prompts alone\): line 1"):
        speedup(model, {"prompt": "Q"})
    (model / "tokenizer_config.json").unlink()
    with pytest.raises(UsageError, match="no chat template"):
        speedup(model, [user("Q"), assistant("AB")])
    (model / "tokenizer.json").unlink()
    with pytest.raises(DraftlaneError, match=r"tokenizer\.json"):
        ChatTokenizer(str(model))


class Counting:
    """Drafts that the numbers go on rising."""

    def start(self, turn):
        self.seen = []

    def observe(self, tokens):
        self.seen += tokens

    def draft(self, depth):
        return [self.seen[-1] + 1 + offset for offset in range(depth)]

    def finish(self):
        pass


def test_the_replay_counts_as_an_engine_does():
    counts = replay(Counting(), [0, 2], [Turn([0], [1, 2, 3, 4, 9, 10], []), Turn([0], [1], [])])
    assert counts == {0: Counts(5, 5, 0, 0), 2: Counts(steps=3, tokens=5, drafted=6, accepted=3)}
    assert counts[2].speedup(0.5) == 5 / 6


def test_settings_that_share_a_drafter_get_what_each_would_alone():
    rng = random.Random(0)
    turns = [Turn([1], rng.choices(range(4), [20, 3, 2, 1], k=150), []) for _ in range(10)]
    together = replay(NgramReplay(1 << 20), PRICES, turns)
    assert together == {price: replay(NgramReplay(1 << 20), [price], turns)[price] for price in PRICES}


def test_the_command_marks_its_estimate_and_needs_neither_torch_nor_vllm(model):
    path = saved(model, {"messages": [user(NOISE), assistant(NOISE)]}).path
    code = "import sys; sys.modules.update(torch=None, vllm=None)\n"
    code += "from draftlane.cli.main import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "estimate", model, "--transcripts", path, "--ngram-memory", "1MiB"]

    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "This is an estimate" in shown.stdout
    assert "Conversation 1 of 1" in shown.stderr
    result = json.loads(subprocess.check_output([*command, "--json"]))
    assert (result["estimate"], result["answers"], result["decoded_tokens"]) == (True, 1, 400)
    more = [path.with_name(f"{name}.jsonl") for name in "ab"]
    for each in more:
        each.write_bytes(path.read_bytes())
    several = [*command[:4], "--json", "--transcripts", path, "--transcripts", *more, model]
    assert json.loads(subprocess.check_output(several))["answers"] == 3
    light, medium, heavy = (load["speedup"] for load in result["loads"])
    assert light > medium > heavy > 2
    assert f"{medium:.2f}x" in shown.stdout
