"""The `vllm serve` command that runs a config without Draftlane."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace

from draftlane.engines.vllm.command_line import parser_names
from draftlane.engines.vllm.command_line.lora_modules import lora_module
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.plan.sizing import NGRAM_DEFAULTS
from draftlane.planning.config import EngineConfig
from draftlane.speculation.methods import Method, Speculation

_KEY = "VLLM_API_KEY=${VLLM_API_KEY:?}"
"""The key itself is not printed. Without it the shell stops, so the server never starts open."""


def serve_command(config: EngineConfig, server_flags: Sequence[str] = (), needs_key: bool = False) -> str:
    words = ["vllm", "serve", config.model, *server_flags, *config.api_flags.argv, *printable_flags(config)]
    words += parser_names.flags(config.tool_call_parser, config.reasoning_parser)
    if config.tool_call_parser:
        words.append("--enable-auto-tool-choice")
    if config.adapters:
        words += ["--lora-modules", *map(lora_module, config.adapters)]
    if config.speculation:
        words += ["--speculative-config", json.dumps(to_vllm_config(_ungoverned(config.speculation)))]
    variables = [f"{name}={shlex.quote(value)}" for name, value in config.env.items()]
    if needs_key:
        variables.append(_KEY)
    return " ".join([*variables, shlex.join(words)])


def _ungoverned(speculation: Speculation) -> Speculation:
    """vLLM verifies all that its lookup finds, which at the governor's ceiling is slower than no drafts."""
    if speculation.method is Method.NGRAM and speculation.max_depth == NGRAM_DEFAULTS.max_depth:
        return replace(speculation, max_depth=speculation.start_depth)
    return speculation


def printable_flags(config: EngineConfig) -> tuple[str, ...]:
    """Without the hub token, since the output gets pasted into bug reports."""
    return config.engine_flags.without("hf-token").argv
