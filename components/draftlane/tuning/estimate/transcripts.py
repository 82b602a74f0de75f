"""Reads logged conversations, with their answers, as OpenAI `messages` or ShareGPT."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftlane.errors import UsageError
from draftlane.tuning.prompts.json_records import json_records
from draftlane.tuning.prompts.messages import to_message
from draftlane.tuning.prompts.prompt import PromptFile
from draftlane.tuning.prompts.records import CONVERSATION_FIELDS, record_fields
from draftlane.tuning.text import BadRecord, decode

log = logging.getLogger(__name__)

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    place: str
    """Where its file has it, such as "line 3"."""
    messages: list[Message]
    tools: list[Any] | None = None
    tenant: str | None = None
    prediction: str = ""
    """For the last answer."""

    @property
    def answers(self) -> list[int]:
        """The indices of the messages that the model wrote. A greeting before any prompt is not one."""
        return [index for index, message in enumerate(self.messages) if index and _is_answer(message)]


def read_transcripts(path: Path) -> list[Conversation]:
    """The conversations that have an answer, in the file's order. The first bad record stops the reading."""
    try:
        records, notes = json_records(decode(path.read_bytes()), PromptFile(path))
        conversations = [_conversation(record, place) for place, record in records]
    except OSError as error:
        raise UsageError(f"Cannot read the transcripts {path}: {error.strerror}.") from None
    except BadRecord as error:
        raise UsageError(f"{path}, {error}.") from None
    answered = [conversation for conversation in conversations if conversation.answers]
    if not answered:
        raise UsageError(
            f"{path} holds no answers, and an estimate replays what the model wrote. Give conversations with "
            "assistant turns, as OpenAI `messages` or ShareGPT; `draftlane tune` takes prompts alone."
        )
    if len(answered) < len(conversations):
        skipped = len(conversations) - len(answered)
        notes.append(f"Skipped {skipped} of {len(conversations)} records, which have no answer")
    for note in notes:
        log.warning("%s: %s.", path, note)
    return answered


def _is_answer(message: Message) -> bool:
    has_output = any(message.get(name) for name in ("content", "tool_calls", "reasoning_content"))
    return message["role"] == "assistant" and has_output


def _conversation(record: Any, place: str) -> Conversation:
    fields = record_fields({"messages": record} if isinstance(record, list) else record)
    name = next((name for name in CONVERSATION_FIELDS if fields.get(name) is not None), None)
    if name is None:
        raise BadRecord(
            place,
            "no conversation with answers here; give `messages` or `conversations`, with assistant turns",
        )
    try:
        turns = fields[name]
        if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
            raise ValueError(f"`{name}` must be a list of messages, not {turns!r:.40}")
        messages = [_message(turn) for turn in turns]
        if fields.get("system") and messages and messages[0]["role"] != "system":
            messages.insert(0, _message({"role": "system", "content": fields["system"]}))
        tenant = fields.get("cache_salt")
        return Conversation(
            place,
            messages,
            tools=_tools(fields.get("tools")),
            tenant=None if tenant is None else str(tenant),
            prediction=_prediction(fields.get("prediction")),
        )
    except ValueError as error:
        raise BadRecord(place, str(error)) from None


def _message(turn: dict[str, Any]) -> Message:
    message = dict(to_message(turn))
    reasoning = turn.get("reasoning_content") or turn.get("reasoning")
    if isinstance(reasoning, str):
        message["reasoning_content"] = reasoning
    calls = message.get("tool_calls")
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    """Chat templates take the arguments as an object. A model may have written some that do not parse."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case _:
            raise ValueError(f"a tool call needs a `function` with a `name`, not {call!r:.40}")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}


def _tools(tools: Any) -> list[Any] | None:
    if isinstance(tools, str) and tools:  # ShareGPT's form
        with suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    if tools and not isinstance(tools, list):
        raise ValueError(f"`tools` must be a list, not {tools!r:.40}")
    return tools or None


def _prediction(prediction: Any) -> str:
    match prediction:
        case None:
            return ""
        case str(content) | {"content": str(content) | list(content)}:
            parts = content if isinstance(content, list) else [content]
            return "".join(to_message({"role": "assistant", "content": [part]})["content"] for part in parts)
    raise ValueError(f'`prediction` must be {{"type": "content", "content": TEXT}}, not {prediction!r:.40}')
