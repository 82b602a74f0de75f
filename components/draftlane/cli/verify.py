"""`draftlane verify`"""

import argparse
import asyncio
import json
from dataclasses import asdict

from draftlane.cli import engine_options, options, workload
from draftlane.cli.table import table
from draftlane.planning.flags import Flags
from draftlane.tuning.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, Outcome
from draftlane.tuning.prompts import read_prompts, spread
from draftlane.tuning.verdict import Difference, Round, Verdict
from draftlane.tuning.verify import VerifyArgs, verify

_CORRUPTIONS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    options.add_count(parser, "--num-prompts", "spread evenly over the file", default=50)
    options.add_count(parser, "--max-tokens", "of each answer", default=128)
    options.add_count(parser, "--concurrency", "when batched", default=16)
    parser.add_argument(
        "--tolerance",
        type=options.amount,
        metavar="NATS",
        help=f"the widest logprob gap that counts as rounding; default: {HALF_TOLERANCE}, "
        f"or {FLOAT32_TOLERANCE} with --dtype float32",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    engine_options.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    verify_args = VerifyArgs(
        engine=engine_options.engine_args(args, vllm_flags),
        prompts=spread(read_prompts(*workload.prompt_files(args)), args.num_prompts),
        max_tokens=args.max_tokens,
        concurrency=args.concurrency,
        tolerance=args.tolerance,
    )
    verdict = asyncio.run(verify(verify_args))
    if args.json:
        print(json.dumps({"result": verdict.result, "summary": verdict.summary, **asdict(verdict)}, indent=2))
    else:
        print(render(verdict))
    return 1 if verdict.result == "corruption" else 0


def render(verdict: Verdict) -> str:
    title = f"{verdict.model} with {verdict.method}"
    if verdict.drafter:
        title += f" {verdict.drafter}"
    header = ("depth", "at once", *Outcome, "widest gap", "equal tokens", "drafted", "accepted")
    rows = [_row(each) for each in (*verdict.rounds, verdict.control) if each]
    corruptions = [
        _corruption(each, difference)
        for each in verdict.rounds
        for difference in each.differences
        if difference.outcome is Outcome.CORRUPTION
    ]
    hidden = len(corruptions) - _CORRUPTIONS_SHOWN
    if hidden > 0:
        corruptions[_CORRUPTIONS_SHOWN:] = [f"--json lists {hidden} more."]
    return "\n\n".join([title, table([header, *rows], "  "), *corruptions, verdict.summary])


def _corruption(round_: Round, difference: Difference) -> str:
    if difference.gap is None:
        rank = "none of the target's likeliest"
    else:
        rank = f"{difference.gap:.3g} below the target's best"
    return (
        f"{difference.prompt}, depth {round_.depth}, {round_.at_once} at once: "
        f"token {difference.agreed + 1} is {rank}\n"
        f"  plain    {difference.expected!r}\n"
        f"  drafted  {difference.got!r}"
    )


def _row(round_: Round) -> tuple[object, ...]:
    gaps = [difference.gap for difference in round_.differences if difference.gap is not None]
    widest_gap = f"{max(gaps):.3g}" if gaps else None
    counts = map(round_.count, Outcome)
    depth = round_.depth or "no drafter"
    return (depth, round_.at_once, *counts, widest_gap, round_.agreed, round_.drafted, round_.accepted)
