"""Turns of a conversation, from the form of any API or data set into OpenAI's chat messages. Pure."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.prompt import Message

LOOKS_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
    "human": "user",
}
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "local_shell_call")
_RESULTS = ("tool_result", "function_call_output", "custom_tool_call_output", "local_shell_call_output")


def is_turn(value: Any) -> bool:
    """A message or an item of the Responses API, or a list that begins with one."""
    match value:
        case [dict(first), *_]:
            return is_turn(first)
        case {"role": _, **rest} | {"from": _, **rest} | {"type": "human" | "ai" | "reasoning", **rest}:
            return not rest.keys().isdisjoint(("content", "value", "parts", "tool_calls", "summary"))
        case {"type": kind, "call_id": _}:
            return kind in (*_CALLS, *_RESULTS)
    return False


def from_json_text(value: Any) -> Any:
    """The list or object that a text holds. Exports write them so, and some do it twice."""
    parsed = value
    with suppress(ValueError, RecursionError):
        while isinstance(parsed, str):
            parsed = json.loads(parsed)
    return parsed if isinstance(parsed, list | dict) else value


def first_of(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "")), None)


def with_parsed_arguments(message: Message) -> Message:
    """A template takes a tool call's arguments as an object. A model may write some that do not parse."""
    calls = [
        call | {"function": call["function"] | {"arguments": from_json_text(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


class MessageList:
    """Gathers turns. Those of the assistant that follow each other are one answer."""

    def __init__(self, place: str, notes: Notes) -> None:
        self.messages: list[Message] = []
        self.place, self._notes = place, notes
        self._turn_start = 0

    def add(self, value: Any, role: str | None = None) -> None:
        """A turn, a part of one, or a whole response. `role` is that of a text that names none."""
        match value:
            case None:
                pass
            case list(items):
                for item in items:
                    self.add(item, role)
            case {"role": str(speaker)} | {"from": str(speaker)} | {"type": "human" | "ai" as speaker}:
                self._add_turn(value, speaker)
            case {"type": kind} if kind in _CALLS:
                self._add_call(value)
            case {"type": kind} if kind in _RESULTS:
                self._add_result(value)
            case {"type": "thinking" | "reasoning"} if thinking := first_of(value, "thinking", "content"):
                self._write("assistant", "reasoning_content", self.text_of(thinking))
            case {"type": "reasoning", "summary": [_, *_] as summary}:
                self._write("assistant", "reasoning_content", self.text_of(summary))
            case {"choices": [first, *others]}:
                self.add(first, "assistant")
                if others:
                    self._notes.add("Left out all but the first choice", self.place)
            case str(text) | {"text": str(text)} | {"refusal": str(text)} if role:
                self._write(role, "content", text)
            case {"message": inner} | {"output": inner} | {"body": inner} | {"content": inner} if inner:
                self.add(inner, role)
            case {"type": kind}:
                self._notes.add(f"Left out a part of the type {kind!r:.40}", self.place)
            case _:
                self._notes.add("Left out a part that is neither a message nor text", self.place)

    def text_of(self, content: Any) -> str:
        inner = MessageList(self.place, self._notes)
        inner.add(content, "user")
        return "\n".join(message["content"] for message in inner.messages)

    def _add_turn(self, turn: dict[str, Any], speaker: str) -> None:
        role = _ROLES.get(speaker.strip().lower())
        if role is None:
            self._notes.add(f"Skipped a turn with the role {speaker!r:.40}", self.place)
            return
        self._turn_start = len(self.messages)
        if role == "tool":
            self._add_result(turn)
            return
        if thinking := first_of(turn, "reasoning_content", "reasoning"):
            self._write(role, "reasoning_content", self.text_of(thinking))
        self.add(first_of(turn, "content", "value", "parts", "text", "refusal"), role)
        calls = first_of(turn, "tool_calls", "function_call") or []
        for call in calls if isinstance(calls, list) else [calls]:
            self._add_call(call)
        if len(self.messages) == self._turn_start:
            self._message(role)
        if turn.get("name"):
            self.messages[-1]["name"] = turn["name"]

    def _add_call(self, call: Any) -> None:
        match call:
            case {"function": {"name": str(name)} as given} | ({"name": str(name)} as given):
                arguments = first_of(given, "arguments", "args", "input") or {}
            case {"type": "local_shell_call", "action": arguments} as given:
                name = "shell"
            case _:
                self._notes.add("Left out a tool call that has no name", self.place)
                return
        if isinstance(given.get("input"), str):  # A custom tool takes free text.
            arguments = {"input": arguments}
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": name, "arguments": arguments}
        calls = self._message("assistant").setdefault("tool_calls", [])
        calls.append({"id": first_of(call, "call_id", "id") or "", "type": "function", "function": function})

    def _add_result(self, result: dict[str, Any]) -> None:
        ids = {"tool_call_id": first_of(result, "tool_call_id", "tool_use_id", "call_id")}
        labels = {name: label for name, label in {**ids, "name": result.get("name")}.items() if label}
        content = self.text_of(first_of(result, "content", "output", "value"))
        self.messages.append({"role": "tool", "content": content, **labels})

    def _write(self, role: str, field: str, text: str) -> None:
        whole = text.encode(errors="ignore").decode()
        if whole != text:
            self._notes.add("Left out half of a surrogate pair, as when an emoji is cut", self.place)
        message = self._message(role)
        message[field] = "\n".join(filter(None, [message.get(field), whole]))

    def _message(self, role: str) -> Message:
        may_go_on = role == "assistant" or len(self.messages) > self._turn_start
        if not (self.messages and self.messages[-1]["role"] == role and may_go_on):
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]
