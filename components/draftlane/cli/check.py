"""`draftlane check`: will this target, drafter and hardware work? No weights are loaded."""

import argparse
import json
from dataclasses import asdict
from typing import Any

from draftlane.cli import engine_options, frontend, http_options, worker
from draftlane.cluster.settings import LOOPBACK
from draftlane.engines.backends import get_backend
from draftlane.engines.vllm.command_line.speculative_config import to_vllm_config
from draftlane.engines.vllm.plan.command import printable_flags, serve_command
from draftlane.errors import UsageError
from draftlane.planning.config import EngineConfig, PreflightResult
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import GIB, format_size
from draftlane.speculation.methods import Method


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `serve` and of `worker`, so that a launch line can be checked as it stands."""
    worker.add_arguments(parser)
    frontend.add_http_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, engine_flags: Flags) -> int:
    if args.skip_check:
        raise UsageError("--skip-check leaves `draftlane check` nothing to do; drop it")
    worker.validate(args, engine_flags)
    worker.validate_membership(args)
    needs_key = not args.headless and frontend.validate(args).needs_key
    engine_args = engine_options.engine_args(args, engine_flags)
    result = get_backend(engine_args.engine).check(engine_args)
    fallback = _vllm_command(args, result.config, needs_key)
    if args.json:
        print(json.dumps(_as_json(result) | {"vllm_command": fallback}, indent=2))
    else:
        print(_as_text(result, fallback))
    return 1 if result.errors else 0


def _vllm_command(args: argparse.Namespace, config: EngineConfig, needs_key: bool) -> str:
    flags = []
    names = worker.served_names(args, config)
    if names != [config.model]:
        flags += ["--served-model-name", *names]
    if args.chat_template:
        flags += ["--chat-template", str(args.chat_template)]
    if args.headless:
        return serve_command(config, [*flags, "--headless"])
    flags += ["--host", LOOPBACK if args.http_host is None else args.http_host, "--port", str(args.http_port)]
    if args.api_server_count > 1:
        flags += ["--api-server-count", str(args.api_server_count)]
    return serve_command(config, [*flags, *http_options.vllm_flags(args)], needs_key)


def _as_json(result: PreflightResult) -> dict[str, Any]:
    config, speculation = result.config, result.config.speculation
    return {
        "ok": not result.errors,
        "model": config.model,
        "hardware": config.hardware,
        "why": config.why,
        "findings": [asdict(finding) for finding in result.findings],
        "speculative_config": to_vllm_config(speculation) if speculation else None,
        "depth": config.depth,
        "start_depth": speculation.start_depth if speculation else None,
        "ngram": asdict(speculation.ngram) if speculation and speculation.ngram else None,
        "drafter_context": config.drafter_context,
        "vllm_flags": printable_flags(config),
        "env": dict(config.env),
        "tool_call_parser": config.tool_call_parser,
        "reasoning_parser": config.reasoning_parser,
        "weight_bytes_per_device": result.weight_bytes_per_device,
        "device_bytes": result.device_bytes,
    }


def _as_text(result: PreflightResult, fallback: str) -> str:
    config = result.config
    rows = {
        "model": config.model,
        "hardware": config.hardware,
        "drafter": config.why,
        "depth": _depth(config),
        "n-gram": _ngram(config),
        "weights": _weights(result),
        "parsers": _parsers(config),
        "vLLM": fallback,
    }
    lines = [f"{label:<9}{value}" for label, value in rows.items() if value]
    for finding in result.findings:
        lines += ["", f"{finding.severity:<9}{finding.field}: {finding.problem}", f"{'':<9}-> {finding.fix}"]
    return "\n".join([*lines, "", _verdict(len(result.errors))])


def _depth(config: EngineConfig) -> str | None:
    if config.speculation is None:
        return None
    governed = f"starts at {config.speculation.start_depth}, then follows the load"
    depth = governed if config.depth is None else config.depth
    return f"{depth}; ceiling {config.speculation.max_depth}"


def _ngram(config: EngineConfig) -> str | None:
    speculation = config.speculation
    if speculation is None:
        return None
    ngram = speculation.ngram
    if ngram is None:
        return "vLLM's own, with no memory of earlier answers" if speculation.method is Method.NGRAM else None
    memory = format_size(ngram.memory_bytes) if ngram.memory_bytes else "no memory"
    text = f"Draftlane's, with {memory} for earlier answers"
    if speculation.mixes_ngram:
        return (
            f"{text}, beside {speculation.method}; ceiling {ngram.max_depth}. The vLLM line runs without it"
        )
    return f"{text}. The vLLM line runs vLLM's own"


def _weights(result: PreflightResult) -> str | None:
    if not result.weight_bytes_per_device:
        return None
    text = f"{result.weight_bytes_per_device / GIB:.1f} GiB per device"
    if result.device_bytes:
        text += f", of {result.device_bytes / GIB:.0f}"
    return text


def _parsers(config: EngineConfig) -> str | None:
    if not (config.tool_call_parser or config.reasoning_parser):
        return None
    return f"tools {config.tool_call_parser or 'none'}, reasoning {config.reasoning_parser or 'none'}"


def _verdict(errors: int) -> str:
    if errors == 0:
        return "Passed."
    return "Failed: 1 error." if errors == 1 else f"Failed: {errors} errors."
