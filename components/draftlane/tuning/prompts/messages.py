"""Turns of a conversation, from ShareGPT's form or OpenAI's into the latter. Pure."""

from typing import Any

from draftlane.tuning.prompts.prompt import Message

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()


def to_message(turn: dict[str, Any]) -> Message:
    """Raises `ValueError`, like `message`."""
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise ValueError(f"a message has the role {speaker!r}; use system, user, assistant or tool")
    tool_use = {name: turn[name] for name in ("name", "tool_calls", "tool_call_id") if turn.get(name)}
    if not turn.keys() & {"content", "value", "tool_calls"}:
        raise ValueError(f"a {role} message has no `content`, only {', '.join(turn)}")
    content = turn.get("content", turn.get("value"))
    return {**message(role, "" if content is None else content), **tool_use}


def message(role: str, content: Any) -> Message:
    if isinstance(content, list):
        content = "\n".join(map(_text_of_part, content))
    if not isinstance(content, str):
        raise ValueError(f"a {role} message must have text as its content, not {content!r:.40}")
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ValueError(
            "the text has half of a surrogate pair, as when an emoji is cut; remove it"
        ) from None
    return {"role": role, "content": content}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value in (None, [], {})


def _text_of_part(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise ValueError(f"only text is supported, not {part!r:.40}")
