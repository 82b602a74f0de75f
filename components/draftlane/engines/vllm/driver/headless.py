"""`--headless`: this node's share of an engine that spans machines."""

from typing import Any
from unittest.mock import patch

from vllm.engine.arg_utils import AsyncEngineArgs

from draftlane.engines.vllm.driver.arguments import parse_server_flags
from draftlane.planning.config import EngineConfig


def run_headless(config: EngineConfig, vllm_config: Any) -> None:
    """vLLM's own headless mode, until the engine ends. Left alone, it would make a config without ours."""
    from vllm.entrypoints.cli import serve

    flags = parse_server_flags(config)
    flags.api_server_count = 0
    with patch.object(AsyncEngineArgs, "create_engine_config", return_value=vllm_config):
        serve.run_headless(flags)
