"""Every spelling of a flag means the same, and a wrong one is refused with its fix."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cli import engine_options, main
from draftlane.cluster.dynamo import parsers
from draftlane.engines.sim.backend import SimBackend
from draftlane.engines.vllm.command_line.reader import read_flags
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.errors import UsageError
from draftlane.planning import recipes
from draftlane.speculation.methods import Method


def speculation_from(line: str):
    parsed = main.parse(["check", "acme/target", *shlex.split(line)])
    config = SimBackend().plan(engine_options.engine_args(*parsed))
    return config.speculation, config.depth


@pytest.mark.parametrize(
    "line",
    [
        "-tp 4",
        "-tp=4",
        "--tensor-parallel-size 4",
        "--tensor_parallel_size=4",
        "-tp 2 --tensor-parallel-size 4",
    ],
)
def test_spellings_of_a_number(line):
    assert read_flags(line.split()).count("tensor-parallel-size") == 4


@pytest.mark.parametrize(("text", "count"), [("8k", 8000), ("8K", 8192), ("1.5m", 1_500_000), ("2G", 2**31)])
def test_sizes(text, count):
    assert read_flags(["--size", text]).count("size") == count


@pytest.mark.parametrize(
    "tokens", [["--size"], ["--size", "0"], ["--size", "-2"], ["--size", "1.5"], ["--size=x"]]
)
def test_what_is_no_count_is_a_wrong_call(tokens):
    with pytest.raises(UsageError, match="--size"):
        read_flags(tokens).count("size")


def test_dotted_keys_merge():
    flags = read_flags(shlex.split("--hf_overrides.rope.factor 4.0 --hf-overrides.rope.type=yarn"))
    assert flags.mapping("hf-overrides") == {"rope": {"factor": 4.0, "type": "yarn"}}


NAMES = st.sampled_from(["block-size", "enforce-eager", "max-model-len"])
SPELLINGS = st.sampled_from(["--{} 1", "--{}=2", "--{}", "--no-{}", "--{}.key 3"])
LINES = st.lists(st.builds(str.format, SPELLINGS, NAMES | NAMES.map(lambda name: name.replace("-", "_"))))


@settings(max_examples=150, derandomize=True, database=None)
@given(own=LINES, defaults=LINES)
def test_defaults_come_first_and_never_touch_the_operators_flags(own, defaults):
    operator = read_flags(" ".join(own).split())
    merged = operator.over(read_flags(" ".join(defaults).split()))
    added = merged.flags[: len(merged.flags) - len(operator.flags)]
    assert merged.flags[len(added) :] == operator.flags
    expected = {flag.name for flag in read_flags(" ".join(defaults).split()).flags}
    assert {flag.name for flag in added} == expected - {flag.name for flag in operator.flags}


def test_json_gives_the_ceiling_and_depth_pins():
    config = '{"method": "draft_model", "model": "a/b", "num-speculative-tokens": 5, "revision": null}'
    speculation, depth = speculation_from(f"--speculative_config '{config}' --depth 2")
    assert to_vllm_config(speculation) == {
        "method": "draft_model",
        "model": "a/b",
        "num_speculative_tokens": 5,
    }
    assert depth == 2


def test_numbers_may_be_spelt_as_vllm_takes_them():
    config = '{"method": "ngram", "num_speculative_tokens": "3", "prompt_lookup_max": 4.0}'
    speculation, _ = speculation_from(f"--speculative-config '{config}'")
    assert json.dumps([speculation.max_depth, speculation.options]) == '[3, {"prompt_lookup_max": 4}]'


def test_without_files_auto_is_ngram():
    assert speculation_from("--depth auto")[0].method is Method.NGRAM
    assert speculation_from("--speculate off") == (None, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--speculate egale3:a/b", "did you mean 'eagle3'"),
        ("--speculate fast", "use one of auto, "),
        ("--speculate ''", "unknown method"),
        ("--speculate eagle3", "eagle3:DRAFTER"),
        ("--speculate mtp:", "mtp:DRAFTER"),
        ("--speculate ngram:4", "loads no drafter"),
        ("--speculate a/b", "eagle3:a/b"),
        ("--connector nixl", "add --role"),
        (
            """--speculative-config '{"enforce_eager": "maybe"}'""",
            "enforce_eager is 'maybe'; give true or false",
        ),
        ("""--speculative-config '{"draft_sample_method": "best"}'""", "give greedy or probabilistic"),
        ("""--speculative-config '{"suffix_decoding_min_token_prob": 2}'""", "from 0 to 1"),
        ("""--speculative-config '{"modle": null}'""", "did you mean 'model'"),
        ("--speculate off --depth 2", "no meaning"),
        ("--depth 5 --max-depth 4", "above --max-depth 4"),
        ("--speculate ngram --speculative-config {}", "drop one"),
        ("--speculative-config {method:ngram}", "not JSON"),
        ("--speculative-config []", "JSON object"),
        ("--speculative-config {}", 'needs a "method"'),
        ("""--speculative-config '{"num_speculative_token": 3}'""", "did you mean 'num_speculative_tokens'"),
        ("""--speculative-config '{"num_speculative_tokens": 0}'""", "from 1 up"),
        ("""--speculative-config '{"num_speculative_tokens": true}'""", "from 1 up"),
        (
            """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}' --max-depth 4""",
            "ceiling",
        ),
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}' --depth 4""", "above"),
    ],
)
def test_a_wrong_call_names_its_fix(line, message):
    with pytest.raises(UsageError, match=message) as caught:
        speculation_from(line)
    assert "\n" not in str(caught.value)


def test_parsers_go_by_either_projects_name():
    assert parsers.tool_call_parser("hermes") == "hermes"
    assert parsers.tool_call_parser("qwen3_xml") == "qwen3_coder"
    assert parsers.reasoning_parser("openai_gptoss") == "gpt_oss"
    with pytest.raises(UsageError, match=r"unknown parser 'hermez'.*hermes"):
        parsers.tool_call_parser("hermez")


def test_dynamo_knows_every_recipes_parsers():
    for target in recipes.targets():
        assert parsers.tool_call_parser(target.tool_call_parser) == target.tool_call_parser
        assert parsers.reasoning_parser(target.reasoning_parser) == target.reasoning_parser
