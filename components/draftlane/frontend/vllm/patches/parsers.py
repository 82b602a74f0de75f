"""Fits vLLM's tool-call and reasoning parsers to a lane."""

import logging
from argparse import Namespace
from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, cast

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.parser.abstract_parser import DelegatingParser
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParser, ToolParserManager
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel

from draftlane.frontend.vllm.patches import dynamo_parsers, long_calls, thinking

log = logging.getLogger(__name__)

FORCED_CALLS = "draftlane_forced_calls"
"""A parser that finds no call. It lets vLLM force one, which is structured output."""

ToolParserManager.register_module(FORCED_CALLS, module=ToolParser)
dynamo_parsers.register()


def choose(args: Namespace, model_type: str, tokenizer: Any) -> None:
    """Settles the parsers' names in `args`."""
    if args.tool_parser_plugin:
        ToolParserManager.import_tool_parser(args.tool_parser_plugin)
    if args.reasoning_parser_plugin:
        ReasoningParserManager.import_reasoning_parser(args.reasoning_parser_plugin)
    if model_type == "gpt_oss":  # Without them, Harmony's channels would show in the text.
        args.reasoning_parser = args.reasoning_parser or "openai_gptoss"
        args.tool_call_parser = args.tool_call_parser or "openai"
    if args.tool_call_parser:
        parser = ToolParserManager.get_tool_parser(args.tool_call_parser)
        args.tool_call_parser = _fitted(ToolParserManager, args.tool_call_parser, parser, tokenizer)
    if args.reasoning_parser:
        parser = ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
        args.reasoning_parser = _fitted(ReasoningParserManager, args.reasoning_parser, parser, tokenizer)
    args.structured_outputs_config.reasoning_parser = args.reasoning_parser


def _fitted(manager: Any, name: str, parser: Any, tokenizer: Any) -> str:
    """vLLM refuses to start if a parser's marks are not tokens. Launches that did so have always started."""
    try:
        parser(tokenizer)
    except RuntimeError as error:
        log.warning("The parser %s may miss its marks in a stream: %s", name, error)
        name += "_on_text"
        manager.register_module(name, module=type(name, (parser,), {"vocab": property(_with_any_mark)}))
    except Exception:
        pass  # Some cannot be made by themselves. vLLM tries them again as it will use them.
    return name


class _Vocabulary(ChainMap[str, int]):
    def __contains__(self, token: object) -> bool:
        return True

    def __missing__(self, token: str) -> int:
        return -1

    def get(self, token: str, default: Any = None) -> int:
        return self[token]


def _with_any_mark(parser: Any) -> Mapping[str, int]:
    return _Vocabulary(cast(MutableMapping[str, int], parser.model_tokenizer.get_vocab()))


def for_requests(parser: Any) -> Any:
    """Holds a forced call to its tool's schema. vLLM does so only for a tool that is `strict`."""
    if parser is None:
        return None

    class Parser(parser):  # type: ignore[misc]
        def adjust_request(self, request: Any) -> Any:
            if request.tool_choice not in (None, "none", "auto"):
                self.tool_strict_level = ToolStrictLevel.PARAMETER
            return super().adjust_request(request)

    return Parser


def for_answers(parser: Any, tool_parser: str | None, reasoning_parser: str | None) -> Any:
    def adapted(parser: Any) -> Any:
        return long_calls.in_growing_pieces(_losing_no_text(parser), tool_parser)

    has_reasoning = parser is not None and parser.reasoning_parser_cls is not None
    if not has_reasoning or parser.parse_delta is not DelegatingParser.parse_delta:
        return adapted(parser)
    plain = type(parser.__name__, (parser,), {"reasoning_parser_cls": None})
    always = reasoning_parser in ("qwen3", "qwen3_on_text")
    return thinking.optional(adapted(parser), adapted(plain), always=always)


def _losing_no_text(parser: Any) -> Any:
    """A stream holds back all that follows a call's mark. If no call comes of it, that is text."""
    if (
        parser is None
        or parser.tool_parser_cls is None
        or parser.parse_delta is not DelegatingParser.parse_delta
    ):
        return parser

    class Parser(parser):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._new_parser = partial(parser, *args, **options)
            self._text = self._content = ""
            self._has_calls = False

        def parse_delta(
            self, delta_text: str, delta_token_ids: list[int], request: Any, **options: Any
        ) -> Any:
            delta = super().parse_delta(delta_text, delta_token_ids, request, **options)
            if self._has_calls or not request.tools:
                return delta
            self._text += delta_text
            if delta is not None:
                self._content += delta.content or ""
                self._has_calls = bool(delta.tool_calls)
            rest = self._held_back(request) if options["finished"] and not self._has_calls else ""
            if rest:
                delta = delta or DeltaMessage()
                delta.content = (delta.content or "") + rest
            return delta

        def _held_back(self, request: Any) -> str:
            if self._content and self._text.endswith(self._content):
                return ""
            _, content, calls = self._new_parser().parse(self._text, request, enable_auto_tools=True)
            if calls or not content or not content.startswith(self._content):
                return ""
            return str(content[len(self._content) :])

    return Parser
