"""From one record, in any of the common schemas, to a prompt. Pure."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = Mapping[str, Any]

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (*CONVERSATION_FIELDS, "prompt", "turns", "instruction", "question", "query", "input", "text")
"""Where a record has several, the first of these counts."""

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_REQUEST_OPTIONS = {"max_tokens", "max_completion_tokens", "max_output_tokens", "response_format", "seed"}
_REQUEST_OPTIONS |= {"stop", "temperature", "tool_choice", "tools", "top_k", "top_p"}


@dataclass(frozen=True)
class Prompt:
    place: str
    """Where its file has it, such as "line 3"."""
    messages: tuple[Message, ...]
    """In OpenAI's form, up to the last turn that awaits an answer."""
    raw: bool = False
    """It is one text to be continued, without a chat template."""
    category: str | None = None

    def request(self, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """The route and the body that ask for its answer."""
        if self.raw:
            return "/v1/completions", {"prompt": self.messages[-1]["content"], **options}
        return "/v1/chat/completions", {"messages": self.messages, **options}


class BadRecord(Exception):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")
        self.place, self.problem = place, problem


def to_prompt(record: Any, place: str) -> Prompt:
    fields = _fields(record)
    try:
        messages = _messages(fields)
    except ValueError as error:
        raise BadRecord(place, str(error)) from None
    raw = fields.get("url") == "/v1/completions"
    if raw and not isinstance(fields.get("prompt"), str):
        raise BadRecord(place, "a request to /v1/completions needs one text as its `prompt`")
    category = fields.get("category")
    return Prompt(place, messages, raw, None if _is_blank(category) else str(category).strip())


def unused_options(record: Any) -> set[str]:
    """The settings of a request that the record has. The command that reads it chooses its own."""
    return {name for name, value in _fields(record).items() if name in _REQUEST_OPTIONS and value is not None}


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and (
        {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    )


def _fields(record: Any) -> dict[str, Any]:
    """A bare text or conversation is a prompt. An OpenAI batch record has its request in `body`."""
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = {name.strip().lower(): value for name, value in record.items()}
    return fields | fields["body"] if isinstance(fields.get("body"), dict) else fields


def _messages(fields: dict[str, Any]) -> tuple[Message, ...]:
    present = [name for name in PROMPT_FIELDS if fields.get(name) is not None]
    if not present:
        found = ", ".join(name for name, value in fields.items() if value is not None) or "nothing"
        raise ValueError(f"no prompt here, only {found}; name its field `prompt` or `messages`")
    name = present[0]
    match fields[name]:
        case blank if _is_blank(blank):
            raise ValueError(f"`{name}` is empty; fill it in, or delete the record")
        case str(text) if name == "instruction" and not _is_blank(fields.get("input")):
            messages = [_message("user", f"{text}\n\n{fields['input']}")]
        case str(text) if name not in CONVERSATION_FIELDS:
            messages = [_message("user", text)]
        case [str(first), *_] if name not in CONVERSATION_FIELDS:  # Later turns need the model's answers.
            messages = [_message("user", first)]
        case [*turns] if all(isinstance(turn, dict) for turn in turns):
            messages = list(map(_turn, turns))
        case other:
            wanted = "a list of messages" if name in CONVERSATION_FIELDS else "text or a list of messages"
            raise ValueError(f"`{name}` must be {wanted}, not {other!r:.40}")
    while messages and messages[-1]["role"] not in ("user", "tool"):
        messages.pop()
    if not messages or _is_blank(messages[-1]["content"]):
        raise ValueError(f"`{name}` has no user turn to answer; add one, or delete the record")
    system = fields.get("system") or fields.get("instructions")
    if not _is_blank(system) and messages[0]["role"] != "system":
        messages.insert(0, _message("system", system))
    return tuple(messages)


def _turn(turn: dict[str, Any]) -> Message:
    speaker = turn.get("role", turn.get("from"))
    if (role := _ROLES.get(str(speaker).lower())) is None:
        raise ValueError(f"a message has the role {speaker!r}; use system, user, assistant or tool")
    tool_use = {name: turn[name] for name in ("name", "tool_calls", "tool_call_id") if turn.get(name)}
    content = turn.get("content", turn.get("value"))
    return {**_message(role, "" if content is None and "tool_calls" in tool_use else content), **tool_use}


def _message(role: str, content: Any) -> Message:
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


def _text_of_part(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)}:
            return text
    raise ValueError(f"only text is supported, not {part!r:.40}")


def _is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [])
