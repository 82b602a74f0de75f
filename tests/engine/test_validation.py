import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.cluster.messages import Lane
from draftlane.frontend.http.errors import ApiError
from draftlane.frontend.http.limits import Limits
from draftlane.frontend.teams.team import Caller
from tests.support.api import CHAT, COMPLETIONS, user
from tests.support.kv_sides import vllm_environment  # noqa: F401

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LEAST = {
    CHAT: {"messages": user("hi")},
    COMPLETIONS: {"prompt": "hi"},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": user("hi"), "max_tokens": 5},
}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def validate(path, body):
    from draftlane.frontend.vllm.validation import validate

    request = validate(path, body, Limits(), ["m"], Caller())
    request.for_vllm(Lane(model="m", name="plain", context_length=100))
    return request


def validated(path=CHAT, **fields):
    return validate(path, json.dumps({"model": "m", **LEAST[path], **fields}).encode())


def meaning(request):
    return request.payload, request.features, request.options, request.ignored


def predicted(content):
    return {"prediction": {"type": "content", "content": content}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"prediction": "x"}, "prediction"),
        (CHAT, {"prediction": {"content": "x"}}, "prediction.type"),
        (CHAT, {"prediction": {"type": "content"}}, "prediction.content"),
        (CHAT, predicted(3), "prediction.content"),
        (CHAT, predicted(["x"]), "prediction.content.0"),
        (CHAT, predicted([{"type": "image_url", "text": "x"}]), "prediction.content.0.type"),
        (CHAT, predicted("é" * 2**18 + "x"), "prediction"),
        (COMPLETIONS, {"prompt": ["a", "b"], **predicted("x")}, "prediction"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"stop": 3}, "stop"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"speculation": {"enable": False}}, "speculation.enable"),
        (CHAT, {"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
        (CHAT, {"structured_outputs": {"regex": "a"}, "guided_regex": "b"}, "guided_regex"),
        (CHAT, {"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        (CHAT, {"guided_choice": []}, "structured_outputs.choice"),
        (CHAT, {"guided_regex": "a" * 2**19}, "guided_regex"),
        (RESPONSES, {"text": {"format": {"schema": "a" * 2**19}}}, "text"),
        (CHAT, {"logit_bias": dict.fromkeys(range(2**15 + 1), 1)}, "logit_bias"),
        (CHAT, {"logit_bias": {"one": 1}}, "logit_bias.one"),
        (CHAT, {"allowed_token_ids": [1] * (2**18 + 1)}, "allowed_token_ids"),
        (CHAT, {"stop_token_ids": [1] * (2**12 + 1)}, "stop_token_ids"),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {}}])}, "messages.0.content.0"),
        (COMPLETIONS, {"prompt": ["a", "b"], "speculation": {"report": True}}, "speculation.report"),
        (RESPONSES, {"speculation": {"report": True}}, "speculation.report"),
        (RESPONSES, {"conversation": "c"}, "conversation"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input.0.content.0"),
        (
            MESSAGES,
            {"messages": user([{"type": "tool_result", "content": [{"type": "image"}]}])},
            "messages.0.content.0.content.0",
        ),
    ],
)
def test_what_cannot_be_honoured_is_named(path, fields, named):
    with pytest.raises(ApiError) as refusal:
        validated(path, **fields)
    assert (refusal.value.status, refusal.value.param) == (400, named)
    assert named in refusal.value.message


def test_a_huge_field_name_is_not_echoed_whole():
    with pytest.raises(ApiError) as refusal:
        validated(speculation={"x" * 10**6: 1})
    assert len(json.dumps(refusal.value.body())) < 5000


def test_values_that_ask_for_nothing_are_accepted():
    idle = {
        "echo": False,
        "best_of": 1,
        "suffix": None,
        "stop": [],
        "logit_bias": {},
        "seed": None,
        "n": None,
    }
    assert meaning(validated(COMPLETIONS, **idle)) == meaning(validated(COMPLETIONS))


def test_a_byte_order_mark_is_accepted():
    marked = validate(COMPLETIONS, b'\xef\xbb\xbf{"model": "m", "prompt": "hi"}')
    assert meaning(marked) == meaning(validated(COMPLETIONS))


def test_a_prediction_is_text_or_parts_and_an_empty_one_is_none():
    parts = [{"type": "text", "text": text} for text in ("a", "", "b")]
    for content, text in ((parts, "ab"), ("ab", "ab"), ("", ""), ([], ""), (parts[1:2], "")):
        request = validated(**predicted(content))
        assert (request.options.prediction, request.features.has_prediction) == (text, bool(text))
    assert validated(**predicted("é" * 2**18)).features.kind == "short+prediction"


def test_completions_default_to_16_tokens_unless_the_limit_is_null():
    assert validated(COMPLETIONS).features.max_tokens == 16
    assert validated(COMPLETIONS, max_tokens=None).features.max_tokens is None


@pytest.mark.parametrize(
    ("fields", "drafts", "needed"),
    [
        ({}, True, set()),
        ({"seed": 1}, False, {"seed"}),
        ({"seed": -1}, True, set()),
        ({"seed": 1, "temperature": 0}, True, set()),
        ({"seed": 1, "speculation": {"enabled": True}}, True, {"seed"}),
        ({"logprobs": False}, True, set()),
        ({"logprobs": True, "thinking_token_budget": 0}, True, {"logprobs", "thinking_token_budget"}),
        ({"speculation": {"enabled": False}}, False, set()),
        ({"min_p": 0}, True, set()),
        ({"min_p": 0.1, "logit_bias": {"1": 1}}, True, {"min_p", "logit_bias"}),
        ({"tools": TOOLS}, True, {"tools"}),
        ({"tools": TOOLS, "tool_choice": "required"}, True, set()),
    ],
)
def test_routing_features(fields, drafts, needed):
    features = validated(**fields).features
    assert (features.drafts, features.fields) == (drafts, needed)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("auto")


@pytest.mark.parametrize("path", LEAST)
def test_any_body_is_accepted_or_gets_a_400(path):
    from draftlane.frontend.vllm.routes import ROUTES

    keys = st.sampled_from(
        sorted({*ROUTES[path].fields, "speculation", "prediction", "type", "json", "content"})
    )
    values = st.recursive(
        SCALARS,
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
        max_leaves=5,
    )

    @settings(derandomize=True, max_examples=200, deadline=None)
    @given(st.dictionaries(keys, values, max_size=2))
    def check(fields):
        try:
            request = validate(path, json.dumps({"model": "m", **LEAST[path], **fields}).encode())
        except ApiError as refusal:
            assert refusal.status == 400
        else:
            assert "speculation" not in request.payload and None not in request.payload.values()

    check()
