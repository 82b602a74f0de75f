"""Answers in the format of each parser that a recipe uses, streamed through the frontend's parsers."""

import json
from functools import cache
from random import Random

from tests.support.processes import SMALL_MODEL

_M3 = "]<]minimax[>["
MARKS = (
    "<tool_call> </tool_call> <think> </think> <|python_tag|> <|tool_call> <tool_call|> <|channel> <channel|>"
)
MARKS += (
    ' <|"|> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>'
)
MARKS += f" <|tool_call_argument_begin|> <mm:think> </mm:think> {_M3}"
TOOL = {"name": "write", "parameters": {"type": "object", "properties": {"text": {"type": "string"}}}}


def _json(text, key="arguments"):
    return json.dumps({"name": "write", key: {"text": text}})


def _each(call, between="\n"):
    return lambda texts: between.join(map(call, texts))


def _kimi(texts):
    calls = (
        f"<|tool_call_begin|>functions.write:{index}<|tool_call_argument_begin|>"
        f"{json.dumps({'text': text})}<|tool_call_end|>"
        for index, text in enumerate(texts)
    )
    return f"<|tool_calls_section_begin|>{''.join(calls)}<|tool_calls_section_end|>"


def _minimax(texts):
    calls = (f'{_M3}<invoke name="write">{_M3}<text>{text}{_M3}</text>{_M3}</invoke>' for text in texts)
    return f"{_M3}<tool_call>{''.join(calls)}{_M3}</tool_call>"


CALLS = {
    "gemma4": _each(lambda text: f'<|tool_call>call:write{{text:<|"|>{text}<|"|>}}<tool_call|>', ""),
    "hermes": _each(lambda text: f"<tool_call>\n{_json(text)}\n</tool_call>"),
    "kimi_k2": _kimi,
    "llama3_json": _each(lambda text: _json(text, "parameters"), "; "),
    "minimax_m3": _minimax,
    "qwen3_coder": _each(
        lambda text: (
            f"<tool_call>\n<function=write>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>"
        )
    ),
}
"""By tool parser: what the model writes to call `write` with each of some texts."""
THINKING = {
    "gemma4": ("gemma4", "<|channel>thought\n{}<channel|>"),
    "hermes": ("qwen3", "<think>{}</think>"),
    "kimi_k2": ("kimi_k2", "<think>{}</think>"),
    "minimax_m3": ("minimax_m3", "<mm:think>{}</mm:think>"),
    "qwen3_coder": ("qwen3", "<think>{}</think>"),
}
"""By tool parser: the reasoning parser that goes with it, and its format."""


@cache
def tokenizer():
    from transformers import AutoTokenizer
    from vllm.tokenizers.hf import get_cached_tokenizer

    loaded = AutoTokenizer.from_pretrained(SMALL_MODEL, model_max_length=10**6)
    loaded.add_tokens(MARKS.split())
    return get_cached_tokenizer(loaded)


def web_page(tokens):
    """Its many `<` are what a parser finds hardest."""
    rng = Random(0)
    rows = (f'<li class="row">{{item {rng.randrange(999)}}}</li>\n' for _ in range(tokens))
    return tokenizer().decode(tokenizer().encode("".join(rows))[:tokens]).strip()


def parser_class(name, is_ours=True):
    from vllm.parser.parser_manager import ParserManager

    from draftlane.frontend.vllm.patches import parsers

    reasoning = THINKING.get(name, (None,))[0]
    parser = ParserManager.get_parser(name, reasoning, enable_auto_tools=True)
    return parsers.for_answers(parser, name, reasoning) if is_ours else parser


def pieces(name, thought, texts):
    """The text and the id of each token."""
    thinking = THINKING[name][1].format(thought) if name in THINKING else ""
    tokens = tokenizer().encode(thinking + CALLS[name](texts))
    return [(tokenizer().decode([token]), [token]) for token in tokens]


def stream(parser_class, pieces):
    """The deltas that the parser gives."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    tools = [{"type": "function", "function": TOOL}]
    request = ChatCompletionRequest(messages=[], tools=tools, tool_choice="auto")
    parser = parser_class(tokenizer(), request.tools, chat_template_kwargs={"enable_thinking": True})
    deltas = (
        parser.parse_delta(text, tokens, request, prompt_token_ids=[1], finished=number == len(pieces))
        for number, (text, tokens) in enumerate(pieces, start=1)
    )
    return [delta for delta in deltas if delta is not None]
