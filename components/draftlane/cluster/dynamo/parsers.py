"""Names of tool-call and reasoning parsers. Dynamo's pipeline does the parsing, so its names count."""

from collections.abc import Collection, Mapping

from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from draftlane.errors import UsageError

_VLLM_TOOL_PARSERS = {
    "deepseek_v31": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v3_2",
    "llama4_json": "llama3_json",
    "llama4_pythonic": "pythonic",
    "openai": "harmony",
    "phi4_mini_json": "phi4",
    "qwen3_xml": "qwen3_coder",
}
_VLLM_REASONING_PARSERS = {
    "minimax_m2_append_think": "minimax_append_think",
    "openai_gptoss": "gpt_oss",
}


def tool_call_parser(name: str | None) -> str | None:
    return _resolve("--tool-call-parser", name, get_tool_parser_names(), _VLLM_TOOL_PARSERS)


def reasoning_parser(name: str | None) -> str | None:
    return _resolve("--reasoning-parser", name, get_reasoning_parser_names(), _VLLM_REASONING_PARSERS)


def _resolve(flag: str, name: str | None, known: Collection[str], aliases: Mapping[str, str]) -> str | None:
    """The name "none" turns off the parser that a recipe would bring."""
    if name is None or name == "none":
        return None
    if (resolved := aliases.get(name, name)) not in known:
        raise UsageError(f"{flag}: unknown parser {name!r}; use none or one of {', '.join(sorted(known))}")
    return resolved
