"""Structured output on real vLLM, with its default choice of grammar backends."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.api import COMPLETIONS, answer, post
from tests.support.checkpoints import write_pair
from tests.support.processes import http, serve

# The tiny model never ends a text, so each of these runs out of things to allow.
ORDINARY = {"json": {"enum": ["yes", "no"]}}
ONLY_ON_GUIDANCE = [
    ({"json": {"type": "integer", "minimum": 10**3, "maximum": 2**64 - 1}}, r"\d{4,20}"),
    ({"json": {"type": "string", "pattern": r"^\p{L}\p{L}$"}}, r'"[^\W\d]{2}"'),
    ({"json": {"type": "integer", "multipleOf": 37, "minimum": 30, "maximum": 70}}, "37"),
]
SLOW_ON_XGRAMMAR = {"type": "string", "pattern": "^([a-z ]{0,100}){0,50}$"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    pair = write_pair("ngram", tmp_path_factory.mktemp("checkpoints"))
    flags = ("--speculate", "ngram", "--depth", 2, "--served-model-name", "m", "--max-model-len", 512)
    with serve(pair.target, *flags, "--dtype", "float32", "--max-num-seqs", 8) as server:
        assert text(server, ORDINARY) in ('"yes"', '"no"')  # vLLM 0.32 would now keep XGrammar for all.
        yield server


def fields(constraint, **more):
    return {
        "model": "m",
        "prompt": "abc",
        "temperature": 0,
        "max_tokens": 40,
        "structured_outputs": constraint,
    } | more


def text(server, constraint):
    return answer(server, COMPLETIONS, **fields(constraint))["choices"][0]["text"]


def routed(server):
    return sum(server.lanes()[0]["routed"].values())


def test_requests_for_different_backends_share_a_batch(server):
    cases = [*ONLY_ON_GUIDANCE, (ORDINARY, '"yes"|"no"')] * 2
    with ThreadPoolExecutor(len(cases)) as pool:
        texts = list(pool.map(lambda case: text(server, case[0]), cases))
    for (_, pattern), written in zip(cases, texts, strict=True):
        assert re.fullmatch(pattern, written)


def test_every_choice_is_constrained(server):
    constraint, pattern = ONLY_ON_GUIDANCE[0]
    body = answer(server, COMPLETIONS, **fields(constraint, n=3, temperature=1))
    assert [bool(re.fullmatch(pattern, choice["text"])) for choice in body["choices"]] == [True] * 3


def test_a_schema_that_xgrammar_would_compile_for_minutes_is_served(server):
    assert re.fullmatch('"[a-z ]+"?', text(server, {"json": SLOW_ON_XGRAMMAR}))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"$ref": "#"}}, "refers only to itself"),
        ({"json": {"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}}, "refers only to itself"),
        ({"grammar": "root ::= root"}, "refers only to itself"),
        ({"regex": r"[^\s\S]"}, "nothing matches"),
        ({"json": {"properties": {f"p{number}": {} for number in range(2000)}}}, "2000 optional properties"),
        ({"json": {"oneOf": [SLOW_ON_XGRAMMAR, {"type": "string"}]}}, "too long to compile"),
        ({"grammar": "root ::= ([a-z]{0,100}){0,50}"}, "too long to compile"),
        ({"choice": []}, "choice"),
        ({"grammar": ""}, "grammar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_grammar_that_cannot_be_served_is_one_400_with_the_cause(server, constraint, cause, stream):
    before = routed(server)
    status, _, body = post(server, COMPLETIONS, **fields(constraint, stream=stream))
    assert (status, cause in body["error"]["message"]) == (400, True), body
    assert routed(server) - before <= 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_dead_end_after_some_tokens_names_its_cause(server, stream):
    before = routed(server)
    request = fields({"regex": r"abc[^\s\S]"}, stream=stream)
    status, _, body = http("POST", server.url + COMPLETIONS, request)
    assert b"nothing matches" in body
    assert (status, routed(server) - before) == (200 if stream else 400, 1)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [({"regex": ""}, ""), ({"choice": [""]}, ""), ({"json": {}}, r'\s*[-\d"\[{tfn].*')],
)
def test_an_empty_constraint_still_constrains(server, constraint, pattern):
    assert re.fullmatch(pattern, text(server, constraint), re.DOTALL)
