"""Turns an `EngineConfig` into vLLM's engine arguments."""

import logging
import os
from pathlib import Path
from typing import Any, NoReturn

from vllm.config import KVEventsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.reasoning import ReasoningParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

from draftlane.engines.vllm.command_line import parser_names
from draftlane.engines.vllm.core import setup_report
from draftlane.engines.vllm.plan import capabilities
from draftlane.errors import UsageError
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import Hardware

log = logging.getLogger(__name__)


def engine_arguments(config: EngineConfig, directory: Path) -> Any:
    """Everything but the drafter, which `GovernorClient` sets. Sockets go in `directory`."""
    # The server's parser takes seconds more to import, so it reads only a line that needs it.
    parse = parse_server_flags if config.api_flags else _parse_engine_flags
    arguments = AsyncEngineArgs.from_cli_args(parse(config))
    # vLLM can give data-parallel ranks an address each only over TCP on every interface.
    if (
        config.has_peers
        and arguments.data_parallel_size == 1
        and arguments.enable_prefix_caching is not False
    ):
        arguments.kv_events_config = KVEventsConfig(
            enable_kv_cache_events=True, publisher="zmq", endpoint=f"ipc://{directory}/kv-events"
        )
    # The frontend parses reasoning. The engine needs the parser to hold a grammar back until thinking ends.
    if config.reasoning_parser is not None:
        name = parser_names.reasoning_parser(config.reasoning_parser)
        if name in ReasoningParserManager.list_registered():
            arguments.reasoning_parser = name
        else:
            log.warning("vLLM lacks the parser %s, so structured output leaves no room to think", name)
    if config.hardware is Hardware.CPU and arguments.enforce_eager:
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Even eager, vLLM would compile for logprobs.
    if needs_cpu_sampler_patch(config):
        if arguments.worker_extension_cls:
            raise UsageError(
                "--worker-extension-cls is taken: speculation on a CPU needs Draftlane's. Drop it."
            )
        arguments.worker_extension_cls = "draftlane.engines.vllm.patches.cpu_sampler.CpuSamplerPatch"
    arguments.worker_extension_cls = arguments.worker_extension_cls or setup_report.EXTENSION
    return arguments


def needs_cpu_sampler_patch(config: EngineConfig) -> bool:
    is_speculating_cpu = config.hardware is Hardware.CPU and config.speculation is not None
    return is_speculating_cpu and capabilities.installed().has_runner_v1


def parse_server_flags(config: EngineConfig) -> Any:
    from draftlane.engines.vllm.command_line.serve_parser import serve_parser

    return _parse(serve_parser(), ["--model", config.model, *(config.engine_flags + config.api_flags).argv])


def _parse_engine_flags(config: EngineConfig) -> Any:
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    return _parse(parser, ["--model", config.model, *config.engine_flags.argv])


def _parse(parser: Any, words: list[str]) -> Any:
    parser.error = _wrong_call
    return parser.parse_args(words)


def _wrong_call(message: str) -> NoReturn:
    raise UsageError(f"{message}. Flags that `--help` does not list must be those of `vllm serve`.")
