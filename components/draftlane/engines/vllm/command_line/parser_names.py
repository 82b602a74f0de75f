"""vLLM's names for tool-call and reasoning parsers, without importing it.

A lane is named after Dynamo's spelling, where Dynamo has the parser.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_TOOL_PARSERS = {
    "deepseek-v4": "deepseek_v4",
    "deepseek_v3_1": "deepseek_v31",
    "deepseek_v3_2": "deepseek_v32",
    "deepseekv4": "deepseek_v4",
    "gemma-4": "gemma4",
    "harmony": "openai",
    "kimi-k3": "kimi_k3",
    "kimi_k25": "kimi_k2",
    "minimax-m3": "minimax_m3",
    "minimax-m3-nom": "minimax_m3",
    "minimax_m3_nom": "minimax_m3",
    "muse": "muse_glimmer",
    "nemotron_nano": "qwen3_coder",
    "phi4": "phi4_mini_json",
    "qwen25": "hermes",
    "qwen3": "qwen3_coder",
}
_REASONING_PARSERS = {
    "deepseek-v4": "deepseek_v4",
    "deepseek_v3_1": "deepseek_v3",
    "deepseek_v3_2": "deepseek_v3",
    "deepseekv4": "deepseek_v4",
    "gemma-4": "gemma4",
    "gpt_oss": "openai_gptoss",
    "kimi-k3": "kimi_k3",
    "kimi_k25": "kimi_k2",
    "minimax-m3": "minimax_m3",
    "minimax_append_think": "minimax_m2_append_think",
    "muse": "muse_glimmer",
    "nemotron3": "nemotron_v3",
    "nemotron_nano": "nemotron_v3",
    "qwen3_coder": "qwen3",
}
"""By Dynamo's name, where the two differ. `frontend/vllm/patches/dynamo_parsers.py` has the rest."""

_REGISTRY_ENTRY = re.compile(r'^    "([\w-]+)": \(', re.MULTILINE)


def tool_call_parser(name: str) -> str:
    return _TOOL_PARSERS.get(name, name)


def reasoning_parser(name: str) -> str:
    return _REASONING_PARSERS.get(name, name)


def flags(tool_calls: str | None, reasoning: str | None) -> tuple[str, ...]:
    """For vLLM's server."""
    chosen = []
    if tool_calls:
        chosen.append(f"--tool-call-parser={tool_call_parser(tool_calls)}")
    if reasoning:
        chosen.append(f"--reasoning-parser={reasoning_parser(reasoning)}")
    return tuple(chosen)


@cache
def installed(package: str) -> frozenset[str]:
    """The parsers in the installed vLLM's `tool_parsers` or `reasoning`."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        return frozenset()
    source = Path(spec.origin).with_name(package) / "__init__.py"
    return frozenset(_REGISTRY_ENTRY.findall(source.read_text("utf-8")) if source.is_file() else ())
