"""`draftlane verify`"""

import argparse
import json
import logging
from dataclasses import asdict

from draftlane.cli import engine_options, options, workload
from draftlane.cli.table import table
from draftlane.engines.backends import get_backend
from draftlane.engines.vllm.flags import VllmFlags
from draftlane.errors import UsageError
from draftlane.tuning.compare import FLOAT32_TOLERANCE, HALF_TOLERANCE, Outcome
from draftlane.tuning.verdict import Round, Verdict

log = logging.getLogger(__name__)

_CORRUPTIONS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    workload.add_arguments(parser)
    parser.add_argument(
        "--num-prompts",
        type=options.count,
        default=50,
        metavar="N",
        help="spread evenly over the file; default: %(default)s",
    )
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
        type=options.amount,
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

    engine_options.refuse_frontend_flags(vllm_flags)
    prompts = Workload(workload.read(args, args.num_prompts), args.max_tokens, args.concurrency)
    engine_args = engine_options.engine_args(args, vllm_flags)
    plan = get_backend(engine_args.engine).plan(engine_args)
    if plan.speculation is None or plan.depth == 0:
        raise UsageError(
            "Nothing would be drafted, so there is nothing to verify. See --speculate and --depth."
        )
    log.info("%s", plan.why)

    # The plan's flags and environment go to both, so that a recipe's settings are not what gets compared.
    drafter = engine_args.drafter_flags()
    # A parser would hold tokens back from the comparison, so a recipe's is not used.
    shared = ["--tool-call-parser=none", "--reasoning-parser=none", *engine_args.target_flags()]
    speculating = Launch(args.model, [*drafter, *shared, *engine_args.engine_flags])
    plain = Launch(args.model, ["--speculate", "off", *shared, *plan.engine_flags], plan.env)
    in_float32 = VllmFlags.parse(plan.engine_flags).text("dtype") in ("float32", "float")
    default = FLOAT32_TOLERANCE if in_float32 else HALF_TOLERANCE
    tolerance = default if args.tolerance is None else args.tolerance

    verdict = asyncio.run(verify(speculating, plain, prompts, tolerance))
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
