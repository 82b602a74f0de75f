"""The flags that choose a model and its drafter, shared by every command that plans an engine."""

import argparse

from draftlane.errors import UsageError
from draftlane.speculation.ask import Ask
from draftlane.speculation.flags import VllmFlags, json_object
from draftlane.speculation.hardware import Hardware
from draftlane.speculation.methods import Method, Speculation
from draftlane.worker.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    group = parser.add_argument_group("engine", "Flags that are not listed here go to vLLM.")
    group.add_argument(
        "--speculate",
        metavar="METHOD",
        help="auto (the default), off, ngram, suffix, mtp, or with a drafter: mtp:DRAFT, eagle3:DRAFT, "
        "dflash:DRAFT, dspark:DRAFT, draft:DRAFT",
    )
    group.add_argument(
        "--speculative-config",
        "--speculative_config",
        metavar="JSON",
        help="vLLM's own form, in place of --speculate; its num_speculative_tokens is the ceiling",
    )
    group.add_argument(
        "--depth",
        type=_depth,
        metavar="auto|N",
        help="tokens drafted per step; auto (the default) chooses at every step",
    )
    group.add_argument("--max-depth", type=_ceiling, metavar="N", help="the most that auto may draft")
    group.add_argument(
        "--hardware", choices=[kind.value for kind in Hardware], type=str.lower, help="default: detected"
    )
    group.add_argument(
        "--tool-call-parser",
        "--tool_call_parser",
        metavar="NAME",
        help="by Dynamo's name or vLLM's, or none; default: the recipe's",
    )
    group.add_argument(
        "--reasoning-parser", "--reasoning_parser", metavar="NAME", help="likewise, for reasoning"
    )
    group.add_argument("--skip-check", action="store_true", help="start even if `draftlane check` objects")


def plan_from(args: argparse.Namespace, vllm_flags: list[str]) -> Plan:
    """Resolve `auto`, and check the result unless `--skip-check`. Warnings go to the log."""
    from draftlane.worker.preflight import hardware, parsers

    speculation, depth = speculation_from(args)
    kind = Hardware(args.hardware) if args.hardware else hardware.detect()
    cpu = ["--enforce-eager", "--kv-cache-memory-bytes", "1G", "--gpu-memory-utilization", "0.1"]
    flags = VllmFlags.parse(vllm_flags).without("enable-auto-tool-choice")
    return Plan(
        args.model,
        kind,
        speculation,
        f"--speculate is {args.speculate or 'auto'}",
        depth,
        flags.over(cpu if kind is Hardware.CPU else []).argv,
        tool_call_parser=parsers.tool_call_parser(args.tool_call_parser),
        reasoning_parser=parsers.reasoning_parser(args.reasoning_parser),
    )


def speculation_from(args: argparse.Namespace) -> tuple[Speculation | None, int | None]:
    """The drafter and the pinned depth from the flags alone. With no files to read, auto is n-gram."""
    if args.speculate and args.speculative_config:
        raise UsageError("--speculate and --speculative-config both choose the drafter; drop one")
    if args.speculative_config:
        ask = Ask.from_vllm_config(json_object("--speculative-config", args.speculative_config))
    else:
        ask = Ask.parse(args.speculate or "auto")
    ask = ask.with_depths(args.depth, args.max_depth)
    if ask.method == "off":
        return None, None
    method = Method.NGRAM if ask.method == "auto" else ask.method
    ceiling = ask.max_depth or max(8, ask.depth or 0)
    lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4} if method is Method.NGRAM else {}
    return Speculation(method, ask.drafter, ceiling, min(4, ceiling), ask.options or lookup), ask.depth


def _depth(text: str) -> int | None:
    if text == "auto":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither auto nor a whole number from 0 up")
    return int(text)


def _ceiling(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up; or use --speculate off")
    return int(text)
