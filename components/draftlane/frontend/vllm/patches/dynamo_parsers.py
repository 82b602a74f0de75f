"""The parsers that Dynamo has and vLLM lacks, so that a launch for Dynamo can keep its flags."""

import json
import re
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tool_parsers import ToolParser, ToolParserManager
from vllm.tool_parsers.utils import partial_tag_overlap


def register() -> None:
    for name in ("basic", "nemotron_deci"):
        ReasoningParserManager.register_module(name, module=OptionalThinking)
    ReasoningParserManager.register_module("kimi", module=KimiThinking)
    for name in ("default", "nemotron_deci"):
        ToolParserManager.register_module(name, module=JsonCalls)
    if "jamba" not in ToolParserManager.list_registered():  # vLLM 0.32 has its own.
        ToolParserManager.register_module("jamba", module=JambaCalls)


def _settled(text: str, *marks: str) -> str:
    """Without an end that may turn out to begin one of the marks."""
    return text[: len(text) - max(partial_tag_overlap(text, mark) for mark in marks)]


class OptionalThinking(ReasoningParser):  # type: ignore[misc]
    """An answer thinks only if it, or the end of its prompt, opens with the mark."""

    start, end = "<think>", "</think>"
    _is_open = _has_ended = False
    _sent = 0

    def adjust_initial_state_from_prompt(self, prompt_token_ids: Sequence[int]) -> None:
        self._is_open = self.model_tokenizer.decode(prompt_token_ids[-8:]).rstrip().endswith(self.start)

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        return self._has_ended

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return []

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        text = model_output.lstrip()
        if not text.startswith(self.start) and (self.start in text or self.end not in text):
            return None, model_output
        reasoning, _, content = text.removeprefix(self.start).partition(self.end)
        return reasoning, content or None

    def extract_reasoning_streaming(self, previous_text: str, current_text: str, *_: Any, **__: Any) -> Any:
        text = current_text.lstrip()
        if self.start.startswith(text):
            return None
        if not (self._is_open or text.startswith(self.start)):
            self._has_ended = True
            return DeltaMessage(content=current_text)
        reasoning, end, content = text.removeprefix(self.start).partition(self.end)
        self._has_ended = bool(end)
        if not end:
            reasoning = _settled(reasoning, self.end)
        new, self._sent = reasoning[self._sent :], len(reasoning)
        return DeltaMessage(reasoning=new or None, content=content or None)


class KimiThinking(OptionalThinking):
    start, end = "◁think▷", "◁/think▷"


class JsonCalls(ToolParser):  # type: ignore[misc]
    """After a mark, a JSON object with a `name` and `arguments` or `parameters`, or a list of them."""

    _MARKS: tuple[str, ...] = ("<TOOLCALL>", "<|python_tag|>")
    _CALL = re.compile(r"(?:<TOOLCALL>|<\|python_tag\|>)\s*")
    _text_sent = _calls_sent = 0

    def adjust_request(self, request: Any) -> Any:
        request = super().adjust_request(request)
        if request.tools and request.tool_choice != "none":
            request.skip_special_tokens = False
        return request

    def extract_tool_calls(self, model_output: str, request: Any) -> Any:
        calls = self._calls(model_output)
        content = self._CALL.split(model_output, maxsplit=1)[0] if calls else model_output
        return ExtractedToolCallInformation(
            tools_called=bool(calls), tool_calls=calls, content=content or None
        )

    def extract_tool_calls_streaming(self, previous_text: str, current_text: str, *_: Any, **__: Any) -> Any:
        """Each call is sent whole."""
        text, *marked = self._CALL.split(current_text, maxsplit=1)
        if not marked:
            text = _settled(text, *self._MARKS)
        calls = self._calls(current_text)
        deltas = [
            DeltaToolCall(
                index=index,
                id=call.id,
                type="function",
                function=DeltaFunctionCall(**call.function.model_dump()),
            )
            for index, call in enumerate(calls)
            if index >= self._calls_sent
        ]
        content = text[self._text_sent :]
        self._text_sent, self._calls_sent = len(text), len(calls)
        return DeltaMessage(content=content or None, tool_calls=deltas) if content or deltas else None

    def _calls(self, text: str) -> list[Any]:
        calls = []
        for mark in self._CALL.finditer(text):
            try:
                value, _ = json.JSONDecoder().raw_decode(text, mark.end())
            except ValueError:
                continue
            for call in value if isinstance(value, list) else [value]:
                if isinstance(call, dict) and isinstance(call.get("name"), str):
                    arguments = json.dumps(
                        call.get("arguments", call.get("parameters", {})), ensure_ascii=False
                    )
                    calls.append(ToolCall(function=FunctionCall(name=call["name"], arguments=arguments)))
        return calls


class JambaCalls(JsonCalls):
    _MARKS = ("<tool_calls>",)
    _CALL = re.compile(r"<tool_calls>\s*")
