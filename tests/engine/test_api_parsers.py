"""The parsers that only Dynamo had, and gpt-oss's Harmony."""

import itertools
import json
import os
import re
import tomllib
from collections import defaultdict
from importlib import resources
from pathlib import Path

import pytest
from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from draftlane.engines.vllm.command_line import parser_names
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.teams.team import Caller
from tests.support import tool_calls
from tests.support.api import CHAT, say, user
from tests.support.processes import SMALL_MODEL, serve
from tests.support.replies import CONVERSATIONS, MESSAGES, SAVE, Reply, ask

SIM = ("--engine", "sim", "--served-model-name", "m", "--sim-step-ms", "0")
CALL = '{"name": "save", "arguments": {"text": "milk"}}'
HARMONY = "TIKTOKEN_ENCODINGS_BASE"
SAVED = ('{"text": "milk"}',)


def test_each_of_dynamos_names_has_a_parser():
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    from draftlane.frontend.vllm.patches import dynamo_parsers

    dynamo_parsers.register()
    tools = set(map(parser_names.tool_call_parser, get_tool_parser_names()))
    reasoning = set(map(parser_names.reasoning_parser, get_reasoning_parser_names()))
    assert tools - set(ToolParserManager.list_registered()) == set()
    assert reasoning - set(ReasoningParserManager.list_registered()) == set()


def test_jambas_calls_are_read_where_vllm_has_dropped_its_parser():
    from draftlane.frontend.vllm.patches.dynamo_parsers import JambaCalls

    found = JambaCalls(None).extract_tool_calls(f"Saving.<tool_calls>\n[{CALL}]\n</tool_calls>", None)
    assert (found.content, tuple(call.function.arguments for call in found.tool_calls)) == ("Saving.", SAVED)


def test_a_thinking_budget_is_kept_from_a_lane_that_would_exceed_it():
    from draftlane.frontend.vllm.validation import validate

    body = {"model": "m", "messages": user("Hi"), "thinking": {"type": "enabled", "budget_tokens": 9}}
    request = validate(MESSAGES, json.dumps(body).encode(), Limits(), ["m"], Caller())
    assert request.features.fields == {"thinking.budget_tokens"}


def test_the_parsers_that_vllm_lacks_work_however_the_answer_is_cut():
    parsers = ("--tool-call-parser", "nemotron_deci", "--reasoning-parser", "basic")
    cases = {
        f"<think>Easy.</think>Saving.<TOOLCALL>[{CALL}]</TOOLCALL>": Reply("Saving.", "Easy.", SAVED),
        "No <think> here, and no <TOOLCALL> either.": Reply("No <think> here, and no <TOOLCALL> either."),
    }
    with serve(SMALL_MODEL, *SIM, *parsers) as server:
        for text, expected in cases.items():
            fields = {"tools": [SAVE[CHAT]], "temperature": 0}
            assert ask(server, CHAT, "m", say(text), **fields) == expected
            for seed in range(10):
                assert ask(server, CHAT, "m", say(text), stream=True, seed=seed, **fields) == expected


def write_gpt_oss(folder, vocabulary):
    """Its config, and a tokenizer made from Harmony's vocabulary."""
    from transformers import GptOssConfig, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    names = "startoftext endoftext 0 1 return constrain 4 channel start end message 9 10 11 call"
    marks = [f"<|{name}|>" for name in names.split()]
    tokenizer = TikTokenConverter(str(vocabulary), extra_special_tokens=marks).converted()
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|return|>", chat_template="{{ messages }}"
    ).save_pretrained(folder)
    GptOssConfig(
        architectures=["GptOssForCausalLM"],
        eos_token_id=tokenizer.token_to_id("<|return|>"),
        quantization_config={"quant_method": "mxfp4"},
    ).save_pretrained(folder)
    return folder


@pytest.mark.thorough
@pytest.mark.skipif(HARMONY not in os.environ, reason=f"{HARMONY} must lead to o200k_base.tiktoken")
def test_gpt_oss_keeps_its_channels_apart_without_a_flag(tmp_path):
    model = write_gpt_oss(tmp_path, Path(os.environ[HARMONY], "o200k_base.tiktoken"))
    thought = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant<|channel|>"
    call = 'commentary to=functions.save <|constrain|>json<|message|>{"text": "milk"}'
    cases = {"final<|message|>Yes.": Reply("Yes.", "Easy."), call: Reply("", "Easy.", SAVED)}
    with serve(model, *SIM) as server:
        for path, stream, text in itertools.product(CONVERSATIONS, (False, True), cases):
            reply = ask(server, path, "m", say(thought + text), tools=[SAVE[path]], stream=stream)
            assert reply == cases[text], (path, stream)


def test_every_parser_of_a_recipe_is_tried_below():
    book = tomllib.loads(resources.files("draftlane.planning").joinpath("recipes.toml").read_text())
    assert set(re.findall(r"'tool_call_parser': '(\w+)'", str(book))) == tool_calls.CALLS.keys()


@pytest.mark.parametrize("name", tool_calls.CALLS)
def test_a_long_call_is_read_in_few_pieces_and_loses_nothing(name, monkeypatch):
    from vllm.parser.engine.parser_engine import ParserEngine

    reads, read = [], ParserEngine._compute_arg_delta
    monkeypatch.setattr(ParserEngine, "_compute_arg_delta", lambda *args: reads.append(1) or read(*args))
    texts = [tool_calls.web_page(3000), "short", "shorter"]
    deltas = tool_calls.stream(tool_calls.parser_class(name), tool_calls.pieces(name, "Hm.", texts))
    arguments = defaultdict(str)
    for call in (call for delta in deltas for call in delta.tool_calls):
        arguments[call.index] += call.function.arguments or ""
    assert [json.loads(each)["text"] for each in arguments.values()] == texts
    assert max(len(deltas), len(reads)) < 200
