"""Where vLLM's `/v1/messages` differs from Anthropic's in a way that clients notice."""

import json
from dataclasses import replace
from typing import Any

from vllm.entrypoints.anthropic.protocol import AnthropicContentBlock, AnthropicCountTokensRequest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code begins a system text with it. vLLM leaves that text out."""


def adapt(serving: Any) -> None:
    """`serving` is vLLM's `AnthropicServingMessages`, which answers by way of a chat request."""
    vllms_request, vllms_message = serving.to_chat_completion_request, serving.messages_full_converter

    def to_chat(request: Any, *, merge_inline_system: bool = False, **options: Any) -> Any:
        _separate_system_texts(request, merge_inline_system)
        chat = vllms_request(request, merge_inline_system=merge_inline_system, **options)
        _continue_last_turn(chat)
        if not chat.tools:  # Or the parser would look for calls.
            chat.tool_choice = "none"
        if isinstance(request, AnthropicCountTokensRequest):
            return _OfAnyLength.model_construct(**dict(chat))
        return chat

    def to_message(chat: Any) -> Any:
        for call in chat.choices[0].message.tool_calls:
            if not _is_object(call.function.arguments):  # It was cut short. vLLM would fail the request.
                call.function.arguments = "{}"
        return vllms_message(chat)

    serving.to_chat_completion_request, serving.messages_full_converter = to_chat, to_message
    # Each request gets a copy of `serving`. All of them should use what this one has found out.
    if hasattr(serving, "_get_disabled_thinking_effort"):  # vLLM 0.36 has an object for it, which they share.
        serving._get_disabled_thinking_effort = serving._get_disabled_thinking_effort


class _OfAnyLength(ChatCompletionRequest):  # type: ignore[misc]
    """Clients count tokens to find out whether a conversation still fits."""

    def build_tok_params(self, model_config: Any) -> Any:
        return replace(super().build_tok_params(model_config), max_total_tokens=None)


def _separate_system_texts(request: Any, are_merged: bool) -> None:
    """vLLM joins them with nothing between."""
    request.system = _blocks(request.system or [])
    prompts = [request.system]
    for turn in request.messages:
        if turn.role == "system":
            turn.content = _blocks(turn.content)
            prompts.append(turn.content)
    if are_merged:
        prompts = [[block for prompt in prompts for block in prompt]]
    for prompt in prompts:
        texts = [block for block in prompt if block.text and not block.text.startswith(_BILLING_HEADER)]
        for block in texts[:-1]:
            block.text += "\n"


def _blocks(content: str | list[Any]) -> list[Any]:
    return [AnthropicContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _continue_last_turn(chat: Any) -> None:
    """A last assistant turn is the start of the answer, so it is too late for the model to think."""
    last = chat.messages[-1] if chat.messages else {}
    if last.get("role") != "assistant" or last.get("tool_calls"):
        return
    if last.get("content"):
        chat.continue_final_message, chat.add_generation_prompt = True, False
        chat.chat_template_kwargs = {"enable_thinking": False, **(chat.chat_template_kwargs or {})}
    else:
        chat.messages.pop()


def _is_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
