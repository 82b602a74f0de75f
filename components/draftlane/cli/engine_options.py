"""The flags that choose a model and its drafter, shared by every command that plans an engine."""

import argparse
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from draftlane.cli import options
from draftlane.engines.vllm.checks.finding import Finding, Severity
from draftlane.engines.vllm.flags import VllmFlags, json_object
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.config import EngineConfig
from draftlane.planning.hardware import Hardware
from draftlane.planning.kv_format import Connector, Role
from draftlane.planning.speculative_args import SpeculativeArgs
from draftlane.speculation.methods import Method, Speculation

if TYPE_CHECKING:
    from draftlane.engines.vllm.preflight import PreflightResult

logger = logging.getLogger(__name__)

_CONNECTORS = {connector.name.lower(): connector for connector in Connector}
_SPECULATIVE_KEYS = {"spec-method": "method", "spec-model": "model", "spec-tokens": "num_speculative_tokens"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add_target_arguments(parser)
    group = parser.add_argument_group("drafter")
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


def add_target_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine", "Flags that are not listed here go to vLLM.")
    group.add_argument(
        "--hardware", choices=[kind.value for kind in Hardware], type=str.lower, help="default: detected"
    )
    group.add_argument(
        "--chat-template",
        "--chat_template",
        type=_template,
        metavar="FILE",
        help="in place of the model's own",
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
    group.add_argument(
        "--role",
        choices=[role.value for role in Role],
        default="agg",
        help="agg (the default) prefills and decodes",
    )
    group.add_argument(
        "--connector", choices=_CONNECTORS, help="what carries KV from prefill to decode; default: nixl"
    )
    group.add_argument("--skip-check", action="store_true", help="start even if `draftlane check` objects")


def as_flags(args: argparse.Namespace, *left_out: str) -> list[str]:
    """Those of `add_target_arguments` that were given, spelt as flags again for a child."""
    parser = argparse.ArgumentParser()
    add_target_arguments(parser)
    defaults = vars(parser.parse_args([]))
    return spelt(args, [name for name in defaults.keys() - left_out if getattr(args, name) != defaults[name]])


def spelt(args: argparse.Namespace, names: Iterable[str]) -> list[str]:
    given = {"--" + name.replace("_", "-"): getattr(args, name) for name in sorted(names)}
    return [
        flag if value is True else f"{flag}={value}" for flag, value in given.items() if value is not None
    ]


def refuse_frontend_flags(vllm_flags: list[str]) -> None:
    for name in ("http-host", "http-port", "api-key", "admin-key", "tls-cert-path", "served-model-name"):
        if name in VllmFlags.parse(vllm_flags):
            raise UsageError(f"This command runs its own private servers; drop --{name}.")


def plan_from(args: argparse.Namespace, vllm_flags: list[str]) -> EngineConfig:
    """Resolve `auto`, and check the result unless `--skip-check`. Warnings go to the log."""
    result = review_from(args, vllm_flags)
    for finding in result.findings:
        if finding not in result.errors:
            logger.log(logging.WARNING if finding.severity == "warning" else logging.INFO, "%s", finding)
    refuse_errors(result.findings)
    return result.plan


def refuse_errors(findings: Iterable[Finding]) -> None:
    errors = [finding for finding in findings if finding.severity is Severity.ERROR]
    if len(errors) == 1:
        raise DraftlaneError(f"{errors[0]} (--skip-check starts anyway)")
    if errors:
        listed = "".join(f"\n  {error}" for error in errors)
        raise DraftlaneError(f"{len(errors)} checks failed (--skip-check starts anyway):{listed}")


def review_from(args: argparse.Namespace, vllm_flags: list[str]) -> "PreflightResult":
    """The plan together with every finding, errors included."""
    from draftlane.cluster.dynamo import parsers
    from draftlane.engines.vllm.preflight import review

    flags = VllmFlags.parse(vllm_flags)
    _refuse_misplaced(args.model, flags)
    ask = _ask(args, flags)
    tools = parsers.tool_call_parser(args.tool_call_parser)
    reasoning = parsers.reasoning_parser(args.reasoning_parser)

    # With a parser, the pipeline always allows automatic tool choice.
    flags = flags.without("speculative-config", *_SPECULATIVE_KEYS, "enable-auto-tool-choice")
    flags = role_flags(args, flags)
    result = review(args.model, ask, flags, args.hardware and Hardware(args.hardware), args.skip_check)
    plan = replace(
        result.plan,
        tool_call_parser=tools if args.tool_call_parser else result.plan.tool_call_parser,
        reasoning_parser=reasoning if args.reasoning_parser else result.plan.reasoning_parser,
    )
    return replace(result, plan=in_role(plan, Role(args.role)))


def role_flags(args: argparse.Namespace, flags: VllmFlags) -> VllmFlags:
    from draftlane.engines.vllm.transfer_flags import with_transfer_config

    return with_transfer_config(flags, Role(args.role), _CONNECTORS.get(args.connector))


def in_role(plan: EngineConfig, role: Role) -> EngineConfig:
    if role is Role.PREFILL and plan.speculation and not plan.speculation.method.has_kv_cache:
        why = f"{plan.speculation.method} keeps no KV, so a prefill worker runs without it."
        plan = replace(plan, speculation=None, depth=None, why=why)
    return replace(plan, role=role)


def speculation_from(args: argparse.Namespace) -> tuple[Speculation | None, int | None]:
    """The drafter and the pinned depth from the flags alone. With no files to read, auto is n-gram."""
    from draftlane.engines.vllm.sizing import size

    ask = _ask(args, VllmFlags())
    if ask.method == "off":
        return None, None
    unread = Method.DRAFT if ask.drafter else Method.NGRAM
    return size(unread if ask.method == "auto" else ask.method, ask), ask.depth


def _ask(args: argparse.Namespace, flags: VllmFlags) -> SpeculativeArgs:
    """vLLM has four spellings of its speculative config: JSON, `-sc`, dotted keys and `--spec-*`."""
    config = flags.mapping("speculative-config")
    config |= {key: flags.text(name) for name, key in _SPECULATIVE_KEYS.items() if name in flags}
    if args.speculative_config is not None:
        config = json_object("--speculative-config", args.speculative_config) | config
    elif not config and "speculative-config" not in flags:
        speculate = "auto" if args.speculate is None else args.speculate
        return SpeculativeArgs.parse(speculate).with_depths(args.depth, args.max_depth)
    if args.speculate is not None:
        raise UsageError("--speculate and --speculative-config both choose the drafter; drop one")
    return SpeculativeArgs.from_vllm_config(config).with_depths(args.depth, args.max_depth)


def _refuse_misplaced(model: str, flags: VllmFlags) -> None:
    if "model" in flags:
        raise UsageError("the model is the first argument here; drop --model")
    if "config" in flags:
        raise UsageError("--config files are not read; pass the flags that it holds on the command line")
    # argparse cannot know that a flag of vLLM's takes a value, and so takes that value for the model.
    if model.replace(".", "").isdecimal() and flags.flags:
        raise UsageError(f"the model would be {model!r}; put MODEL before vLLM's flags")


def _template(text: str) -> Path:
    """It is read again later, which would find a pipe empty."""
    path = Path(text).absolute()
    with suppress(OSError, UnicodeDecodeError):
        if path.is_file():
            path.read_text()
            return path
    raise argparse.ArgumentTypeError(f"{text} is not a file of text that can be read")


def _depth(text: str) -> int | None:
    return None if options.depth(text) == "auto" else int(text)


def _ceiling(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up; or use --speculate off")
    return int(text)
