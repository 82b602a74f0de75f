"""From one record, in any of the documented layouts, to a prompt or a conversation. Pure."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.messages import LOOKS_LIKE_JSON, MessageList, first_of, from_json_text, is_turn
from draftlane.tuning.prompts.prompt import Conversation, Message, Prompt, PromptFile

_CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = (
    *_CONVERSATION_FIELDS,
    "prompt",
    "turns",
    "instruction",
    "question",
    "query",
    "input",
    "text",
)
"""Where a record has several, the first of these counts."""
_ANSWER_FIELDS = ("response", "output", "outputs", "completion", "answer")
_ENVELOPES = ("model_parameters", "request", "proxy_server_request", "body", "inputs", "input", "messages")
"""An object in one of these holds the request, or some of its fields."""
_TENANT_FIELDS = ("tenant", "cache_salt", "safety_identifier", "user", "end_user", "user_id")
_SPANS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
"""Langfuse's observations, other than a model's generation."""
_LABELS = {"id", "category", "model", "method", "url", "path", "lane", "key_name", *_TENANT_FIELDS}
"""Nobody would expect these in a prompt, so they are left out without a word, like any `*_id`."""
_SETTINGS = ("max_", "top_", "seed", "temperature")
"""They are named although they hold no text. The command that reads the file chooses its own."""


class RecordReader:
    """Takes from `_fields` what it uses, so that the rest is what was left out. Raises `ValueError`."""

    def __init__(self, record: Any, place: str, file: PromptFile, notes: Notes) -> None:
        if isinstance(record, ValueError):
            raise record
        self._place, self._notes = place, notes
        self._fields = fields = _lower(record) if isinstance(record, dict) else {"prompt": record}
        if fields.get("type") in _SPANS or fields.get("cache_hit") in (True, "True", "true"):
            raise ValueError("it is a span or a cache hit, and no call to a model")
        self._wanted: Sequence[str] = PROMPT_FIELDS
        self._open_request((file.field or "").strip().lower())
        self._raw = file.raw or first_of(fields, "url", "path") == "/v1/completions"
        self._messages = self._take_messages()
        self._tools = () if self._raw else self._take_tools()

    def prompt(self) -> Prompt:
        messages = self._messages
        while messages and messages[-1]["role"] not in ("user", "tool"):
            messages.pop()
        if not messages or (messages[-1]["role"] == "user" and not messages[-1]["content"].strip()):
            raise ValueError("it has no user's text to answer")
        if self._raw and len(messages) > 1:
            raise ValueError("a conversation needs a template; drop --raw")
        self._take(*_ANSWER_FIELDS)
        name_left_out(self._fields, self._notes)
        return Prompt(self._place, tuple(messages), self._raw, self._tools)

    def conversation(self) -> Conversation:
        """Where the answer is beside the request, the request's own assistant turns are only its history."""
        fields, messages = self._fields, self._messages
        if fields.get("status") == "failure" or fields.get("level") == "ERROR":
            raise ValueError("the call failed")
        first = 1  # A greeting before any prompt is not an answer.
        if messages and (response := self._take_response()):
            if messages[-1]["role"] == "assistant":
                messages.pop()
            first = len(messages)
            messages += response
        answers = [index for index in range(first, len(messages)) if _is_answer(messages[index])]
        if not answers:
            raise ValueError("it has no answer; `draftlane tune` takes prompts alone")
        prediction = self._prediction()
        metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
        owners = [*map(fields.get, _TENANT_FIELDS), metadata.get("user_id")]
        trace = first_of(fields, "trace_id", "traceid", "id", "request_id")
        name_left_out(fields, self._notes)
        return Conversation(
            self._place,
            tuple(messages),
            self._raw,
            self._tools,
            answers,
            is_verbatim=self._raw or "arrived" in fields,
            prediction=prediction,
            tenant="\n".join(str(owner) for owner in owners if owner) or None,
            trace=None if trace is None else str(trace),
        )

    def _open_request(self, path: str) -> None:
        """`path` is --prompt-field. The objects on its way are opened, and its end names the prompt."""
        while path and self._open(path.partition(".")[0]):
            path = path.partition(".")[2]
        for name in _ENVELOPES:
            if name != "input" or "instruction" not in self._fields:
                self._open(name)
        if path:
            self._wanted = [path]

    def _open(self, name: str) -> bool:
        inner = from_json_text(self._fields.get(name))
        if not isinstance(inner, dict) or is_turn(inner):
            return False
        prompt_fields = [each for each in PROMPT_FIELDS if each in _lower(inner)]
        if name == "input" and not prompt_fields:
            return False
        del self._fields[name]
        self._fields |= _lower(inner)
        self._wanted = prompt_fields or self._wanted
        return True

    def _take_messages(self) -> list[Message]:
        name = next((name for name in self._wanted if self._fields.get(name) is not None), None)
        if name is None:
            missing = "prompt" if self._wanted == PROMPT_FIELDS else f"`{self._wanted[0]}`"
            found = ", ".join(self._fields) or "braces"
            raise ValueError(f"no {missing} here, only {found:.200}; name its field with --prompt-field")
        gathered = MessageList(self._place, self._notes)
        for number, turn in enumerate(self._turns(name, self._fields.pop(name)), start=1):
            gathered.place = f"{self._place}, turn {number}"
            gathered.add(turn)
        messages = gathered.messages
        if any(message["content"] == "redacted-by-litellm" for message in messages):
            raise ValueError("its text is redacted")
        if messages and messages[0]["role"] != "system" and not self._raw:
            gathered.place = self._place
            if system := gathered.text_of(self._take("system", "instructions", "system_prompt")):
                messages.insert(0, {"role": "system", "content": system})
        return messages

    def _turns(self, name: str, value: Any) -> list[Any]:
        parsed = from_json_text(value)
        if is_turn(parsed) or name in (*_CONVERSATION_FIELDS, "turns"):
            value = parsed
        match value:
            case str(text):
                if name in (*_CONVERSATION_FIELDS, "input") and LOOKS_LIKE_JSON.match(text):
                    self._notes.add(f"Took the JSON in `{name}` for the user's words", self._place)
                while name == "instruction" and (more := self._take("input", "context")):
                    text += f"\n\n{more}"
                return [{"role": "user", "content": text}]
            case [str() | list() as first, *later] if name not in _CONVERSATION_FIELDS:
                if later:  # They would need the model's answers to the first.
                    self._notes.add(f"Left out all but the first item of `{name}`", self._place)
                return self._turns(name, first)
            case [] | [dict() | list(), *_]:
                return list(value)
            case dict() if is_turn(value):
                return [value]
        raise ValueError(f"`{name}` must be text or a list of messages")

    def _take_response(self) -> list[Message]:
        response = self._take(*_ANSWER_FIELDS)
        match parsed := from_json_text(response):
            case {"choices": [dict(), *_]} | {"object": "response"} | {"role": "assistant"}:
                response = parsed
            case _ if is_turn(parsed):
                response = parsed
            case str() if self._messages[-1]["role"] == "assistant":  # It is a data set's label.
                return []
        gathered = MessageList(f"{self._place}, the answer", self._notes)
        gathered.add(response, "assistant")
        return gathered.messages

    def _prediction(self) -> str:
        prediction = self._take("prediction")
        content = prediction.get("content") if isinstance(prediction, dict) else prediction
        parts = content if isinstance(content, list) else [content]
        return "".join(map(MessageList(f"{self._place}, `prediction`", self._notes).text_of, parts))

    def _take_tools(self) -> tuple[dict[str, Any], ...]:
        """A field of that name with something else in it stays among those left out."""
        for name in ("tools", "functions", "function"):
            tools = from_json_text(self._fields.get(name))
            if isinstance(tools, list):
                del self._fields[name]
                functions = tuple(filter(None, map(_openai_tool, tools)))
                if len(functions) < len(tools):
                    self._notes.add("Left out a tool that is no function", self._place)
                return functions
        return ()

    def _take(self, *names: str) -> Any:
        return next((self._fields.pop(name) for name in names if not _is_blank(self._fields.get(name))), None)


def name_left_out(fields: Mapping[str, Any], notes: Notes) -> None:
    for name, value in fields.items():
        is_label = name in _LABELS or name.endswith("_id") or _is_blank(value)
        if not is_label and (name.startswith(_SETTINGS) or isinstance(value, str | list | dict)):
            notes.add("Left out these fields (--prompt-field chooses the prompt's)", f"`{name:.60}`")


def _lower(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items()}


def _is_blank(value: Any) -> bool:
    return (value.strip() if isinstance(value, str) else value) in (None, "", [], {}, "{}", "null")


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(
        first_of(message, "content", "tool_calls", "reasoning_content")
    )


def _openai_tool(tool: Any) -> dict[str, Any] | None:
    """Anthropic, Responses and data sets give the bare function. The API bans the dots in BFCL's names."""
    match tool:
        case {"function": dict()}:
            return dict(tool)
        case {"name": str(name)}:
            function = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
            if "input_schema" in function:
                function["parameters"] = function.pop("input_schema")
            return {"type": "function", "function": function | {"name": name.replace(".", "_")}}
    return None
