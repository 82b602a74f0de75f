"""Names of tool-call and reasoning parsers. Lanes are named after Dynamo's, where it has the parser."""

from collections.abc import Collection, Mapping

from dynamo._core import get_reasoning_parser_names, get_tool_parser_names

from draftlane.errors import UsageError

_VLLM_TOOL_PARSERS = {
    "deepseek_v31": "deepseek_v3_1",
    "deepseek_v32": "deepseek_v3_2",
    "llama4_json": "llama3_json",
    "openai": "harmony",
    "phi4_mini_json": "phi4",
    "qwen3_xml": "qwen3_coder",
}
"""Only other names for the same parser, or two parsers would share a lane."""
_NEAREST_TOOL_PARSERS = {"llama4_pythonic": "pythonic"}
_VLLM_REASONING_PARSERS = {
    "minimax_m2_append_think": "minimax_append_think",
    "openai_gptoss": "gpt_oss",
}


def tool_call_parser(name: str | None, others: Collection[str] = ()) -> str | None:
    """`others` are the names that vLLM takes."""
    known = {*get_tool_parser_names(), *_NEAREST_TOOL_PARSERS, *others}
    return _resolve("--tool-call-parser", name, known, _VLLM_TOOL_PARSERS)


def reasoning_parser(name: str | None, others: Collection[str] = ()) -> str | None:
    return _resolve(
        "--reasoning-parser", name, {*get_reasoning_parser_names(), *others}, _VLLM_REASONING_PARSERS
    )


def for_model_card(tool_calls: str | None, reasoning: str | None) -> tuple[str | None, str | None]:
    """Without those that Dynamo lacks."""
    tool_calls = _NEAREST_TOOL_PARSERS.get(tool_calls or "", tool_calls)
    return (
        tool_calls if tool_calls in get_tool_parser_names() else None,
        reasoning if reasoning in get_reasoning_parser_names() else None,
    )


def _resolve(flag: str, name: str | None, known: Collection[str], aliases: Mapping[str, str]) -> str | None:
    """The name "none" turns off the parser that a recipe would bring."""
    if name is None or name == "none":
        return None
    resolved = aliases.get(name, name)
    if resolved not in known:
        raise UsageError(f"{flag}: unknown parser {name!r}; use none or one of {', '.join(sorted(known))}")
    return resolved
