"""`draftlane verify`"""

import argparse
import json
import logging
import math
from dataclasses import asdict, replace
from pathlib import Path

from draftlane.cli import engine_options, options
from draftlane.cli.remote import table
from draftlane.errors import UsageError
from draftlane.speculation.planning.flags import VllmFlags
from draftlane.tuning.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, Outcome
from draftlane.tuning.prompts import BUILT_IN, Prompt, read_prompts
from draftlane.tuning.verdict import Round, Verdict

log = logging.getLogger(__name__)

_DRAFTER_OPTIONS = {"speculate", "speculative_config", "depth", "max_depth"}
_FRONTEND_FLAGS = ("http-host", "http-port", "api-key", "admin-key")
_CORRUPTIONS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prompts",
        type=Path,
        default=BUILT_IN,
        metavar="FILE",
        help="JSON Lines, JSON, CSV or text; default: a dozen of Draftlane's own",
    )
    parser.add_argument(
        "--num-prompts",
        type=options.count,
        default=50,
        metavar="N",
        help="use the first N; default: %(default)s",
    )
    parser.add_argument("--raw", action="store_true", help="use no chat template, as for a base model")
    parser.add_argument(
        "--max-tokens",
        type=options.count,
        default=128,
        metavar="N",
        help="of each answer; default: %(default)s",
    )
    parser.add_argument(
        "--concurrency",
        type=options.count,
        default=16,
        metavar="N",
        help="when batched; default: %(default)s",
    )
    parser.add_argument(
        "--tolerance",
        type=_nats,
        metavar="NATS",
        help=f"the widest logprob gap that counts as rounding; default: {HALF_TOLERANCE}, "
        f"or {FLOAT32_TOLERANCE} with --dtype float32",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    engine_options.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    import asyncio

    from draftlane.tuning.server import Launch
    from draftlane.tuning.verify import Workload, verify

    for name in _FRONTEND_FLAGS:
        if name in VllmFlags.parse(vllm_flags):
            raise UsageError(f"verify runs its own private servers; drop --{name}.")
    workload = Workload(_prompts(args), args.max_tokens, args.concurrency)
    plan = engine_options.plan_from(args, vllm_flags)
    if plan.speculation is None or plan.depth == 0:
        raise UsageError(
            "Nothing would be drafted, so there is nothing to verify. See --speculate and --depth."
        )
    log.info("%s", plan.why)

    # The plan's flags and environment go to both, so that a recipe's settings are not what gets compared.
    drafter, shared = _engine_flags(args)
    speculating = Launch(args.model, [*drafter, *shared, *vllm_flags])
    plain = Launch(args.model, ["--speculate", "off", *shared, *plan.vllm_flags], plan.env)
    in_float32 = VllmFlags.parse(plan.vllm_flags).text("dtype") in ("float32", "float")
    default = FLOAT32_TOLERANCE if in_float32 else HALF_TOLERANCE
    tolerance = default if args.tolerance is None else args.tolerance

    verdict = asyncio.run(verify(speculating, plain, workload, tolerance))
    if args.json:
        print(json.dumps({"result": verdict.result, "summary": verdict.summary, **asdict(verdict)}, indent=2))
    else:
        print(render(verdict))
    return 1 if verdict.result == "corruption" else 0


def render(verdict: Verdict) -> str:
    rounds = [*verdict.rounds, *filter(None, [verdict.control])]
    header = ("depth", "at once", *Outcome, "widest gap", "equal tokens", "drafted", "accepted")
    title = f"{verdict.model} with {' '.join(filter(None, (verdict.method, verdict.drafter)))}"
    corrupted = [
        f"{found.prompt}, depth {each.depth}, {each.at_once} at once: token {found.agreed + 1} is "
        + (
            "none of the target's likeliest"
            if found.gap is None
            else f"{found.gap:.3g} below the target's best"
        )
        + f"\n  plain    {found.expected!r}\n  drafted  {found.got!r}"
        for each in verdict.rounds
        for found in each.differences
        if found.outcome is Outcome.CORRUPTION
    ]
    if (hidden := len(corrupted) - _CORRUPTIONS_SHOWN) > 0:
        corrupted[_CORRUPTIONS_SHOWN:] = [f"--json lists {hidden} more."]
    return "\n\n".join([title, table([header, *map(_row, rounds)], "  "), *corrupted, verdict.summary])


def _row(each: Round) -> tuple[object, ...]:
    gaps = [found.gap for found in each.differences if found.gap is not None]
    return (
        *(each.depth or "no drafter", each.at_once, *map(each.count, Outcome)),
        *(f"{max(gaps):.3g}" if gaps else None, each.agreed, each.drafted, each.accepted),
    )


def _prompts(args: argparse.Namespace) -> list[Prompt]:
    prompts = read_prompts(args.prompts)
    if len(prompts) > args.num_prompts:
        log.info(
            "Using the first %d of %d prompts; --num-prompts changes that", args.num_prompts, len(prompts)
        )
    prompts = prompts[: args.num_prompts]
    if not args.raw:
        return prompts
    if conversation := next((prompt for prompt in prompts if len(prompt.messages) > 1), None):
        raise UsageError(
            f"{args.prompts}, {conversation.place}: a conversation needs a template; drop --raw."
        )
    return [replace(prompt, raw=True) for prompt in prompts]


def _engine_flags(args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The engine options spelt as flags again: those that choose the drafter, and the rest."""
    parser = argparse.ArgumentParser()
    engine_options.add_arguments(parser)
    # A parser would hold tokens back from the comparison, so a recipe's is not used.
    given = {"tool_call_parser": "none", "reasoning_parser": "none"} | {
        name: getattr(args, name)
        for name, default in vars(parser.parse_args(["--", args.model])).items()
        if getattr(args, name) != default
    }
    drafter: list[str] = []
    shared: list[str] = []
    for name, value in given.items():
        flag = "--" + name.replace("_", "-")
        (drafter if name in _DRAFTER_OPTIONS else shared).append(flag if value is True else f"{flag}={value}")
    return drafter, shared


def _nats(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
