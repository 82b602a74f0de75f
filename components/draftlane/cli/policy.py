"""`draftlane policy`"""

import argparse
import asyncio
import json
from dataclasses import asdict

from draftlane.cli import options, remote
from draftlane.cli.table import table
from draftlane.cluster.status import PolicyStatus
from draftlane.errors import UsageError
from draftlane.planning.flags import Flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="needed only where several are served")
    parser.add_argument("--lane", help="its name or method; needed only where several speculate")
    parser.add_argument(
        "--depth", type=options.depth, metavar="auto|N", help="pin the depth, or let the governor choose"
    )
    parser.add_argument("--max-depth", type=options.whole, metavar="N", help="set the ceiling")
    parser.add_argument(
        "--weight",
        type=_weight,
        metavar="auto|SHARE",
        help="give the lane this share of requests, as 0.05 or 5%%; 0 drains it; auto routes by speed",
    )
    options.add_targets(parser, required=False)
    parser.add_argument("--reset", action="store_true", help="go back to what the workers were started with")
    remote.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    policies = asyncio.run(_show_or_change(args))
    if args.json:
        print(json.dumps({"lanes": [asdict(policy) for policy in policies]}, indent=2))
    else:
        rows = [(each.model, each.lane, each.depth, each.max_depth, each.weight) for each in policies]
        print(table([("model", "lane", "depth", "ceiling", "weight"), *rows]))
        for each in policies:
            if each.ttft_seconds and each.tpot_seconds:
                targets = f"--ttft {1000 * each.ttft_seconds:g}ms --tpot {1000 * each.tpot_seconds:g}ms"
                print(f"Lane {each.lane} of {each.model} is sized for {targets}.")
            if not each.ready:
                print(f"Lane {each.lane} of {each.model} is not serving. Its policy applies when it does.")
    return 0


async def _show_or_change(args: argparse.Namespace) -> list[PolicyStatus]:
    settings = {"depth": args.depth, "max_depth": args.max_depth, "weight": args.weight}
    settings |= {"ttft_seconds": args.ttft, "tpot_seconds": args.tpot}
    if not args.reset:
        settings = {name: value for name, value in settings.items() if value is not None}
    if args.weight == "auto":
        settings["weight"] = None
    async with remote.connect(args.url, args.api_key) as client:
        if settings:
            return await client.change_policy(args.model, args.lane, **settings)
        policies = [each for each in await client.policies() if _matches(each, args.model, args.lane)]
    if not policies:
        raise UsageError("No lane matches. `draftlane policy` lists them all.")
    return policies


def _matches(policy: PolicyStatus, model: str | None, lane: str | None) -> bool:
    method = policy.lane.split("-")[0]
    return model in (None, policy.model) and lane in (None, policy.lane, method)


def _weight(text: str) -> float | str:
    return text if text == "auto" else options.share(text)
