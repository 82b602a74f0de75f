"""From one record, in any of the documented layouts, to a prompt. Pure."""

import json
from collections.abc import Iterator
from typing import Any

from draftlane.tuning.prompts.messages import is_blank, message, to_message
from draftlane.tuning.prompts.prompt import Message, Prompt, PromptFile
from draftlane.tuning.text import BadRecord

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (*CONVERSATION_FIELDS, "prompt", "turns", "instruction", "question", "query", "input", "text")
"""Where a record has several, the first of these counts."""

_INPUT_FIELDS = ("input", "context")
"""They follow an `instruction`."""
_SYSTEM_FIELDS = ("system", "instructions", "system_prompt")
_TOOL_FIELDS = ("tools", "function")
_NOT_READ_WHEN_RAW = ("system_prompt", *_TOOL_FIELDS)
_NOT_READ_BY_LEGACY = ("context", *_NOT_READ_WHEN_RAW)

_LABELS = {"id", "category", "model", "method", "url"}
"""Nobody would expect these in a prompt, so they are left out without a word, like any `*_id`."""
_SETTINGS = {
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "seed",
    "temperature",
    "top_k",
    "top_p",
}
"""They are named although they hold no text. The command that reads the file chooses its own."""


class EmptyRecord(Exception):
    """It has no user's text to answer."""


def to_prompt(record: Any, place: str, file: PromptFile) -> tuple[Prompt, list[str]]:
    """With the names of what was left out. Raises `BadRecord` or `EmptyRecord`."""
    try:
        return _RecordReader(record, file).read(place)
    except ValueError as error:
        raise BadRecord(place, str(error)) from None


class _RecordReader:
    """Takes from `_fields` what it uses, so that the rest is what was left out."""

    def __init__(self, record: Any, file: PromptFile) -> None:
        self._fields = record_fields(record)
        self._wanted: tuple[str, ...] = PROMPT_FIELDS
        self._left_out: list[str] = []
        if file.field:
            self._descend(file.field.strip().lower().removeprefix("body."))  # The body is already open.
        if file.legacy:
            self._leave_out(_NOT_READ_BY_LEGACY)
        elif file.raw:
            self._leave_out(_NOT_READ_WHEN_RAW)

    def read(self, place: str) -> tuple[Prompt, list[str]]:
        name = self._prompt_field()
        raw = self._fields.get("url") == "/v1/completions"
        if raw and not isinstance(self._fields.get("prompt"), str):
            raise ValueError("a request to /v1/completions needs one text as its `prompt`")
        messages = self._messages(name, self._fields.pop(name))
        while messages and messages[-1]["role"] not in ("user", "tool"):
            messages.pop()
        if not messages or is_blank(messages[-1]["content"]):
            raise EmptyRecord
        if messages[0]["role"] != "system":
            system = self._take(_SYSTEM_FIELDS)
            if system is not None:
                messages.insert(0, message("system", system))
        prompt = Prompt(place, tuple(messages), raw, () if raw else self._tools())
        self._leave_out(tuple(self._fields))
        return prompt, self._left_out

    def _descend(self, path: str) -> None:
        """An object on the way is read as the record, so that the prompt keeps the fields beside it."""
        head, _, rest = path.partition(".")
        if not isinstance(self._fields.get(head), dict):
            self._wanted = (path,)
            return
        inner = record_fields(self._fields.pop(head))
        self._leave_out(tuple(self._fields))
        self._fields = inner
        if rest:
            self._descend(rest)

    def _leave_out(self, names: tuple[str, ...]) -> None:
        for name in names:
            if is_worth_naming(name, self._fields.pop(name, None)):
                self._left_out.append(f"`{name}`")

    def _prompt_field(self) -> str:
        present = [name for name in self._wanted if name in self._fields]
        for name in present:
            if self._fields[name] is not None:
                return name
        if present or not self._fields:
            raise EmptyRecord
        missing = "no prompt" if self._wanted == PROMPT_FIELDS else f"no `{self._wanted[0]}`"
        found = ", ".join(self._fields)
        raise ValueError(f"{missing} here, only {found:.200}; name the prompt's field with --prompt-field")

    def _messages(self, name: str, value: Any) -> list[Message]:
        if is_blank(value):
            raise EmptyRecord
        is_conversation = name in CONVERSATION_FIELDS and self._wanted == PROMPT_FIELDS
        match value:
            case str(text) if name == "instruction":
                inputs = [f"\n\n{each}" for each in self._take_all(_INPUT_FIELDS)]
                return [message("user", "".join([text, *inputs]))]
            case str(text) if not is_conversation:
                return [message("user", text)]
            case [str() | [] | [dict(), *_] as first_turn, *later] if not is_conversation:
                if later:  # They would need the model's answers to the first.
                    self._left_out.append(f"all but the first item of `{name}`")
                return self._messages(name, first_turn)
            case [*turns] if all(isinstance(turn, dict) for turn in turns):
                return [to_message(turn) for turn in turns]
        wanted = "a list of messages" if is_conversation else "text or a list of messages"
        raise ValueError(f"`{name}` must be {wanted}, not {value!r:.40}")

    def _tools(self) -> tuple[dict[str, Any], ...]:
        """In OpenAI's form. A field of that name with something else in it stays among those left out."""
        for name in _TOOL_FIELDS:
            tools = _parse_tools(self._fields.get(name))
            if tools is not None:
                del self._fields[name]
                return tuple(map(_openai_tool, tools))
        return ()

    def _take(self, names: tuple[str, ...]) -> Any:
        return next(self._take_all(names), None)

    def _take_all(self, names: tuple[str, ...]) -> Iterator[Any]:
        for name in names:
            if not is_blank(self._fields.get(name)):
                yield self._fields.pop(name)


def record_fields(record: Any) -> dict[str, Any]:
    """A bare text or conversation is a prompt. An OpenAI batch record has its request in `body`."""
    if not isinstance(record, dict):
        return {"prompt": record}
    fields = {name.strip().lower(): value for name, value in record.items()}
    if isinstance(fields.get("body"), dict):
        fields |= fields.pop("body")
    return fields


def is_worth_naming(name: str, value: Any) -> bool:
    if name in _LABELS or name.endswith("_id") or is_blank(value):
        return False
    return name in _SETTINGS or isinstance(value, str | list | dict)


def _parse_tools(value: Any) -> list[dict[str, Any]] | None:
    """ShareGPT and CSV have them as JSON in a string."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    if isinstance(value, list) and all(map(_is_function, value)):
        return value
    return None


def _is_function(tool: Any) -> bool:
    return isinstance(tool, dict) and ("function" in tool or isinstance(tool.get("name"), str))


def _openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """BFCL, ShareGPT and Responses give the bare function. The API bans the dots in BFCL's names."""
    if "function" in tool:
        return tool
    function = {key: value for key, value in tool.items() if key != "type"}
    function["name"] = tool["name"].replace(".", "_")
    return {"type": "function", "function": function}
