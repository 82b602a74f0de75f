"""`draftlane check`: will this target, drafter and hardware work? No weights are loaded."""

import argparse
import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from draftlane.cli import engine_options
from draftlane.engines.vllm.flags import VllmFlags
from draftlane.errors import UsageError
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import GIB

if TYPE_CHECKING:
    from draftlane.engines.vllm.preflight import PreflightResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    engine_options.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    if args.skip_check:
        raise UsageError("--skip-check leaves `draftlane check` nothing to do; drop it")
    review = engine_options.review_from(args, vllm_flags)
    result = _result(review)
    print(json.dumps(result, indent=2) if args.json else _text(review, result["weight_bytes_per_device"]))
    return 1 if review.errors else 0


def _result(review: "PreflightResult") -> dict[str, Any]:
    from draftlane.planning.memory import weights_per_device

    plan, speculation = review.plan, review.plan.speculation
    return {
        "ok": not review.errors,
        "model": plan.model,
        "hardware": plan.hardware,
        "why": plan.why,
        "findings": [asdict(finding) for finding in review.findings],
        "speculative_config": speculation.vllm_config() if speculation else None,
        "depth": plan.depth,
        "start_depth": speculation.start_depth if speculation else None,
        "drafter_context": plan.drafter_context,
        "vllm_flags": _without_token(plan),
        "env": dict(plan.env),
        "tool_call_parser": plan.tool_call_parser,
        "reasoning_parser": plan.reasoning_parser,
        "weight_bytes_per_device": weights_per_device(review.setup),
        "device_bytes": review.setup.devices.memory,
    }


def _text(review: "PreflightResult", weights: int | None) -> str:
    plan, device = review.plan, review.setup.devices.memory
    rows = {"model": plan.model, "hardware": str(plan.hardware), "drafter": plan.why}
    if speculation := plan.speculation:
        governed = f"starts at {speculation.start_depth}, then follows the load"
        rows["depth"] = f"{governed if plan.depth is None else plan.depth}; ceiling {speculation.max_depth}"
    if weights:
        rows["weights"] = f"{weights / GIB:.1f} GiB per device" + (
            f", of {device / GIB:.0f}" if device else ""
        )
    if plan.tool_call_parser or plan.reasoning_parser:
        rows["parsers"] = (
            f"tools {plan.tool_call_parser or 'none'}, reasoning {plan.reasoning_parser or 'none'}"
        )
    rows["vLLM"] = _vllm_command(plan)

    lines = [f"{label:<9}{value}" for label, value in rows.items()]
    for finding in review.findings:
        lines += ["", f"{finding.severity:<9}{finding.field}: {finding.problem}", f"{'':<9}-> {finding.fix}"]
    errors = len(review.errors)
    return "\n".join([*lines, "", f"Failed: {errors} error{'s' * (errors > 1)}." if errors else "Passed."])


def _vllm_command(plan: EngineConfig) -> str:
    words = ["vllm", "serve", plan.model, *_without_token(plan)]
    if plan.speculation:
        words += ["--speculative-config", json.dumps(plan.speculation.vllm_config())]
    return " ".join([*(f"{name}={value}" for name, value in plan.env.items()), shlex.join(words)])


def _without_token(plan: EngineConfig) -> tuple[str, ...]:
    """The output gets pasted into bug reports."""
    return VllmFlags.parse(plan.vllm_flags).without("hf-token").argv
