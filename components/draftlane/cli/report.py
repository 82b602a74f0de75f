"""`draftlane report`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from draftlane.planning.flags import Flags
from draftlane.tuning.sweep.advice import advise
from draftlane.tuning.sweep.row import grouped


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, metavar="FILE.csv", help="from `draftlane tune`")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.html", help="default: beside the sweep")
    parser.add_argument("--json", action="store_true", help="print the recommendations and rows as JSON")


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    from draftlane.tuning.report import write_report  # It imports matplotlib.

    output = args.output or args.sweep.with_suffix(".html")
    rows = write_report(args.sweep, output)
    advice = {target: advise(own) for target, own in grouped(rows, lambda row: row.target).items()}
    if args.json:
        recommendations = {target: asdict(each) for target, each in advice.items()}
        listed = [row.model_dump() for row in rows]
        print(json.dumps({"recommendations": recommendations, "rows": listed}, indent=2))
    else:
        for target, each in advice.items():
            print(target, each.summary, each.command, *each.details(), sep="\n  ", end="\n\n")
        print(f"Wrote {output}")
    return 0
