"""`draftlane selftest`"""

import argparse
import asyncio
import json
import textwrap
from collections import Counter

from draftlane.cli import engine_options, options, remote, workload
from draftlane.errors import UsageError
from draftlane.planning.flags import Flags
from draftlane.planning.kv_format import Connector
from draftlane.tuning.progress import duration
from draftlane.tuning.prompts import read_prompts
from draftlane.tuning.selftest.result import DRAFTING, SPLIT, Check, Status
from draftlane.tuning.selftest.run import Report, selftest
from draftlane.tuning.selftest.workload import CPU_SIZES, GPU_SIZES, SelftestArgs

_SKIPPABLE = (*DRAFTING, *SPLIT)
_WIDTH = 110


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def default(name: str) -> str:
        return f"default: {getattr(GPU_SIZES, name)}, or {getattr(CPU_SIZES, name)} on a CPU"

    workload.add_arguments(parser)
    options.add_count(parser, "--max-tokens", f"of each answer; {default('max_tokens')}")
    options.add_count(parser, "--concurrency", f"under load; {default('concurrency')}")
    parser.add_argument(
        "--tolerance", type=options.amount, metavar="NATS", help="the widest logprob gap that is rounding"
    )
    parser.add_argument(
        "--skip",
        type=_checks,
        action="extend",
        default=[],
        metavar="CHECKS",
        help=f"with commas, of: {', '.join(_SKIPPABLE)}",
    )
    remote.add_arguments(parser, default_url=False)
    engine_options.add_arguments(parser, default_model=f"{GPU_SIZES.model}, or {CPU_SIZES.model} on a CPU")


def _checks(text: str) -> list[Check]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in _SKIPPABLE:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_SKIPPABLE)}")
    return [Check(name) for name in names]


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    if args.role != "agg":
        raise UsageError("--role is not needed: with --connector, a worker of each role is started. Drop it.")
    connector = Connector[args.connector.upper()] if args.connector else None
    args.connector = None
    selftest_args = SelftestArgs(
        engine=engine_options.engine_args(args, vllm_flags),
        prompts=read_prompts(*workload.prompt_files(args)),
        max_tokens=args.max_tokens,
        concurrency=args.concurrency,
        tolerance=args.tolerance,
        connector=connector,
        url=args.url,
        api_key=args.api_key,
        skip=args.skip,
    )
    report = asyncio.run(selftest(selftest_args))
    print(json.dumps(report.to_json(), indent=2) if args.json else render(report))
    return 1 if report.has_failed else 0


def render(report: Report) -> str:
    title = " ".join(word for word in (report.model, report.method and f"with {report.method}") if word)
    lines = []
    for check, result in report.results.items():
        label = f"{result.status:<9}{check:<11}"
        wrapped = textwrap.wrap(
            result.reason, _WIDTH - len(label), break_long_words=False, break_on_hyphens=False
        )
        lines.append(label + f"\n{'':<{len(label)}}".join(wrapped))
    counts = Counter(result.status for result in report.results.values())
    total = f"{counts[Status.PASS]} passed, {counts[Status.FAIL]} failed, {counts[Status.SKIPPED]} skipped"
    return "\n".join([title, "", *lines, "", f"{total}, in {duration(report.seconds)}."])
