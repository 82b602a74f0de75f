"""`draftlane report`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from draftlane import files
from draftlane.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sweep", type=Path, metavar="FILE.csv", help="from `draftlane tune`")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT.html", help="default: beside the sweep")
    parser.add_argument("--json", action="store_true", help="print the recommendations and rows as JSON")


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    from draftlane.tuning.prompts.records import BadRecord
    from draftlane.tuning.report import render
    from draftlane.tuning.sweep.advice import advise
    from draftlane.tuning.sweep.row import grouped
    from draftlane.tuning.sweep.sheet import from_csv

    try:
        rows = from_csv(args.sweep.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {args.sweep}: {error.strerror}.") from None
    except BadRecord as error:
        raise UsageError(f"{args.sweep}, {error.place}: {error.problem}.") from None
    output = args.output or args.sweep.with_suffix(".html")
    if output.resolve() == args.sweep.resolve():
        raise UsageError(f"The page would replace {args.sweep}. Give -o another name.")
    files.replace(output, render(rows, args.sweep.name))

    advice = {target: advise(own) for target, own in grouped(rows, lambda row: row.target).items()}
    if args.json:
        recommendations = {target: asdict(each) for target, each in advice.items()}
        print(
            json.dumps(
                {"recommendations": recommendations, "rows": [row.model_dump() for row in rows]}, indent=2
            )
        )
    else:
        for target, each in advice.items():
            print(f"{target}\n  {each.summary}\n  {each.command}\n")
        print(f"Wrote {output}")
    return 0
