"""`draftlane plan`"""

import argparse
import asyncio
import json
from dataclasses import asdict

from draftlane.cli import options, remote
from draftlane.cli.table import table
from draftlane.cluster.sizing import LanePlan
from draftlane.errors import DraftlaneError
from draftlane.planning.flags import Flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_targets(parser, required=True)
    parser.add_argument(
        "--scale", type=options.amount, default=1.0, metavar="N", help="plan for N times the present traffic"
    )
    remote.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    plans = asyncio.run(_ask(args))
    if not plans:
        raise DraftlaneError("No lane has a worker, so nothing has been measured. Start one.")
    if args.json:
        print(json.dumps({"lanes": [asdict(plan) for plan in plans]}, indent=2))
    else:
        print("\n\n".join(map(describe, plans)))
    return 1 if all(plan.problem for plan in plans) else 0


async def _ask(args: argparse.Namespace) -> list[LanePlan]:
    question = {"ttft_seconds": args.ttft, "tpot_seconds": args.tpot, "scale": args.scale}
    async with remote.connect(args.url, args.api_key) as client:
        answer = await client.call("POST", "/draftlane/plan", question)
        return client.parse(answer["lanes"], list[LanePlan])


def describe(plan: LanePlan) -> str:
    title = f"{plan.model}, lane {plan.lane}"
    if plan.problem:
        return f"{title}\n  {plan.problem}"
    rows = [("", "workers", "p90 TTFT", "p90 TPOT", ""), ("now", _spell(plan.workers), "", "", "")]
    for name, fleet in (("aggregated", plan.aggregated), ("split", plan.split)):
        if fleet:
            times = f"{1000 * fleet.ttft_seconds:.0f} ms", f"{1000 * fleet.tpot_seconds:.1f} ms"
            doubt = "rough: no batch so large has been measured" if fleet.is_extrapolated else ""
            rows.append((name, _spell(fleet.workers), *times, doubt))
    verdict = "Splitting pays." if plan.splitting_pays else "Splitting does not pay."
    return f"{title}, at {plan.requests_per_second:.1f} requests a second\n{table(rows, '  ')}\n  {verdict}"


def _spell(workers: dict[str, int]) -> str:
    return " + ".join(f"{count} {role}" for role, count in workers.items())
