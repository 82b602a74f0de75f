"""Keeps the cost of streaming a tool call linear. vLLM's parsers read the whole call again for each piece."""

from typing import Any

from vllm.parser.engine.events import EventType
from vllm.parser.engine.parser_engine import ParserEngine

from draftlane.frontend.vllm.patches import override

EVERY_TOKEN_UNTIL = 64
GROWTH = 1 / 8
"""After that many tokens, a piece has this share of the call so far. So the call is read about 9 times."""
_JSON_PARSERS = ("hermes", "llama3_json")
"""They can take pieces too, like those on vLLM's parser engine, if a piece ends where a call begins."""
_JSON_CALL = '"name"'


def in_growing_pieces(parser: Any, tool_parser: str | None) -> Any:
    if parser is None or not tool_parser:
        return parser
    is_engine = issubclass(parser, ParserEngine) or getattr(
        parser.tool_parser_cls, "engine_based_streaming", False
    )
    if not is_engine and tool_parser.removesuffix("_on_text") not in _JSON_PARSERS:
        return parser

    class Parser(parser):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._call_index: int | None = None
            self._call_tokens = 0
            """Since the parser last gave text or began a call. Some give nothing until the call is whole."""
            self._piece_text = ""
            self._piece_tokens: list[int] = []

        def parse_delta(
            self, delta_text: str, delta_token_ids: list[int], request: Any, **options: Any
        ) -> Any:
            self._piece_text += delta_text
            self._piece_tokens += delta_token_ids
            if not is_engine and _JSON_CALL in self._piece_text[-len(delta_text + _JSON_CALL) :]:
                self._call_tokens = 0
            is_long = self._call_tokens > EVERY_TOKEN_UNTIL
            if is_long and len(self._piece_tokens) < GROWTH * self._call_tokens and not options["finished"]:
                return None
            text, tokens = self._piece_text, self._piece_tokens
            self._piece_text, self._piece_tokens = "", []
            delta = super().parse_delta(text, tokens, request, **options)
            may_hide_thinking = not getattr(request, "include_reasoning", True) and self._call_index is None
            if request.tools and not may_hide_thinking:
                self._call_tokens += len(tokens)
            if delta is not None:
                index = delta.tool_calls[-1].index if delta.tool_calls else self._call_index
                if delta.content or delta.reasoning or index != self._call_index:
                    self._call_index, self._call_tokens = index, 0
            return delta

    return Parser


def _join_arguments(self: Any, events: list[Any], finished: bool = False) -> Any:
    """The engine cuts a piece at every `<`, and would read the call again for each part."""
    joined: list[Any] = []
    for event in events:
        last = joined[-1] if joined else None
        if (
            last
            and last.type is event.type is EventType.ARG_VALUE_CHUNK
            and last.tool_index == event.tool_index
        ):
            last.value += event.value
        else:
            joined.append(event)
    return _events_to_delta(self, joined, finished)


_events_to_delta = ParserEngine._events_to_delta
override(ParserEngine, "_events_to_delta", _join_arguments)
