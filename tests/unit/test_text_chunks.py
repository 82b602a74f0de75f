import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftlane.frontend.request.checks import CHAT, COMPLETIONS, MESSAGES
from draftlane.frontend.vllm.text_chunks import TextChunks, is_one_text

TEXT = st.text('a"\\\n\x01%{鱼🐟')


def event(choice, **fields):
    chunk = {"id": 'a"b', "model": "m", "choices": [{"index": 0, "finish_reason": None, **choice}], **fields}
    return f"data: {json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"


@settings(derandomize=True, deadline=None, max_examples=30)
@given(TEXT, TEXT)
def test_a_chunk_differs_from_its_template_only_in_its_text(first, later):
    for choice in (lambda text: {"text": text}, lambda text: {"delta": {"content": text}}):
        chunks = TextChunks()
        assert chunks.learn(event(choice(first)))
        assert chunks.chunk(later).decode() == event(choice(later))


@pytest.mark.parametrize(
    "first",
    [
        event({"delta": {"role": "assistant", "content": ""}}),
        event({"delta": {"reasoning": "a"}}),
        event({"text": "a", "logprobs": {}}),
        event({"text": "a", "token_ids": [1]}),
        event({"text": "a"}, usage={}),
    ],
)
def test_a_chunk_with_more_than_text_is_no_template(first):
    assert not TextChunks().learn(first)


def test_only_a_single_choice_of_openais_is_one_text():
    assert is_one_text(COMPLETIONS, {"prompt": [1, 2]})
    assert not is_one_text(COMPLETIONS, {"prompt": ["a", "b"]})
    assert not is_one_text(CHAT, {"n": 2})
    assert not is_one_text(CHAT, {"echo": True})
    assert not is_one_text(MESSAGES, {})
