"""Restates the turns that clients replay, where vLLM would refuse them or keep only a part. Pure.

Each function edits the payload. What is malformed stays as it is, for vLLM to refuse.
"""

import json
from typing import Any

from draftlane.frontend.http.schema import Object

_HOSTED_ITEMS = ("web_search_call", "file_search_call", "tool_search_call")
_HOSTED_BLOCKS = ("server_tool_use", "web_search_tool_result", "web_fetch_tool_result")
"""Traces of the tools that a vendor ran, in a conversation that began there."""


def chat_turns(payload: Object) -> None:
    """Other servers leave out a call's id or type, or give its arguments as an object."""
    for turn in payload.get("messages", ()):
        for number, call in enumerate(_objects(turn.get("tool_calls"))):
            function = call.get("function")
            if isinstance(function, dict):
                call["id"] = call.get("id") or f"call_{number}"
                call["type"] = call.get("type") or "function"
                if not isinstance(function.get("arguments"), str):
                    function["arguments"] = json.dumps(function.get("arguments") or {})


def responses_items(payload: Object) -> list[str]:
    """Returns the names of what it left out."""
    items = payload.get("input")
    if not isinstance(items, list):
        return []
    kept, ignored = [], []
    for item in items:
        if item.get("type") in _HOSTED_ITEMS:
            ignored.append(f"input.{item['type']}")
        elif item.get("type") == "reasoning":
            kept += _reasoning(item)
        else:
            if item.get("role") == "assistant":
                _join_content(item)
            kept.append(item)
    payload["input"] = kept
    return ignored


def _reasoning(item: Object) -> list[Object]:
    """Only OpenAI can read `encrypted_content`. Without text the item would render as an empty turn."""
    text = _text_of(item.get("content")) or _text_of(item.get("summary"))
    if not text:
        return []
    content = [{"type": "reasoning_text", "text": text}]
    return [item | {"content": content, "summary": [], "encrypted_content": None}]


def _join_content(message: Object) -> None:
    """vLLM reads only the first part."""
    text = _text_of(message.get("content"))
    if text is not None:
        message |= {"type": "message", "content": [{"type": "output_text", "text": text}]}


def _text_of(parts: Any) -> str | None:
    """None unless it is a list of nothing but text."""
    if not isinstance(parts, list):
        return None
    texts = [part.get("text", part.get("refusal")) for part in _objects(parts)]
    if len(texts) < len(parts) or not all(isinstance(text, str) for text in texts):
        return None
    return "\n".join(map(str, texts))


def anthropic_turns(payload: Object) -> list[str]:
    """Returns the names of what it left out."""
    ignored = []
    for turn in payload.get("messages", ()):
        blocks = _objects(turn.get("content"))
        hosted = [block["type"] for block in blocks if block.get("type") in _HOSTED_BLOCKS]
        if hosted:
            turn["content"] = [block for block in blocks if block.get("type") not in _HOSTED_BLOCKS]
            ignored += [f"messages.{name}" for name in hosted]
    return ignored


def _objects(value: Any) -> list[Object]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
