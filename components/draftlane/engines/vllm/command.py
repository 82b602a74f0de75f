"""The `vllm serve` command that runs a config without Draftlane."""

import json
import shlex

from draftlane.engines.vllm.flags import VllmFlags
from draftlane.engines.vllm.speculative_config import to_vllm_config
from draftlane.planning.config import EngineConfig


def serve_command(config: EngineConfig) -> str:
    words = ["vllm", "serve", config.model, *printable_flags(config)]
    if config.speculation:
        words += ["--speculative-config", json.dumps(to_vllm_config(config.speculation))]
    variables = [f"{name}={value}" for name, value in config.env.items()]
    return " ".join([*variables, shlex.join(words)])


def printable_flags(config: EngineConfig) -> tuple[str, ...]:
    """Without the hub token, since the output gets pasted into bug reports."""
    return VllmFlags.parse(config.engine_flags).without("hf-token").argv
