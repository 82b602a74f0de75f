"""`draftlane policy`"""

import argparse
import json

from draftlane.cli import options, remote
from draftlane.errors import UsageError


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
    parser.add_argument("--reset", action="store_true", help="go back to what the workers were started with")
    remote.add_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    given = {name: getattr(args, name) for name in ("depth", "max_depth", "weight")}
    change = given if args.reset else {name: value for name, value in given.items() if value is not None}
    if args.weight == "auto":
        change["weight"] = None
    if change:
        body = {"model": args.model, "lane": args.lane, **change}
        lanes = remote.call(args, "PATCH", "/draftlane/policy", body)["lanes"]
    else:
        lanes = [
            lane
            for lane in remote.call(args, "GET", "/draftlane/policy")["lanes"]
            if args.model in (None, lane["model"])
            and args.lane in (None, lane["lane"], lane["lane"].split("-")[0])
        ]
        if not lanes:
            raise UsageError("No lane matches. `draftlane status` lists them.")
    if args.json:
        print(json.dumps({"lanes": lanes}, indent=2))
    else:
        rows = [[lane[key] for key in ("model", "lane", "depth", "max_depth", "weight")] for lane in lanes]
        print(remote.table([("model", "lane", "depth", "ceiling", "weight"), *rows]))
    return 0


def _weight(text: str) -> float | str:
    return text if text == "auto" else options.share(text)
