"""`--headless`: this node's share of an engine that spans machines."""

import logging
import signal
from typing import Any
from unittest.mock import patch

from vllm.engine.arg_utils import AsyncEngineArgs

from draftlane.engines.vllm.driver.arguments import parse_server_flags
from draftlane.planning.config import EngineConfig

log = logging.getLogger(__name__)


def run_headless(config: EngineConfig, vllm_config: Any) -> None:
    """vLLM's own headless mode, until the engine ends. Left alone, it would make a config without ours."""
    from vllm.entrypoints.cli import serve

    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # vLLM handles only SIGTERM and SIGINT.
        signal.signal(signal.SIGHUP, _stop_on_hangup)
    flags = parse_server_flags(config)
    flags.api_server_count = 0
    with patch.object(AsyncEngineArgs, "create_engine_config", return_value=vllm_config):
        serve.run_headless(flags)


def _stop_on_hangup(*_: object) -> None:
    log.info("Stopping on SIGHUP")
    signal.raise_signal(signal.SIGTERM)
