"""`draftlane tune`"""

import argparse
import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftlane import files
from draftlane.cli import engine_options, options, remote, workload
from draftlane.cli.table import table
from draftlane.errors import UsageError
from draftlane.planning.hardware import Hardware

if TYPE_CHECKING:
    from draftlane.tuning.sweep.row import Row
    from draftlane.tuning.sweep.run import Settings

log = logging.getLogger(__name__)

_ON_A_CPU = {"num_prompts": 12, "max_tokens": 64, "concurrency": [1, 4, 16], "requests_per_client": 1}
_ON_A_GPU = {"num_prompts": 64, "max_tokens": 256, "concurrency": [1, 8, 32, 128], "requests_per_client": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def sized(
        name: str, meaning: str, kind: Callable[[str], Any] = options.count, metavar: str = "N"
    ) -> None:
        cpu, gpu = (str(sizes[name]).strip("[]").replace(" ", "") for sizes in (_ON_A_CPU, _ON_A_GPU))
        meaning = f"{meaning}; default: {cpu} on a CPU, {gpu} on a GPU"
        parser.add_argument("--" + name.replace("_", "-"), type=kind, metavar=metavar, help=meaning)

    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="with --url, needed only where there are several"
    )
    workload.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE.csv", help="default: sweep.csv, or a free name"
    )
    parser.add_argument(
        "--speculate",
        action="append",
        default=[],
        metavar="METHOD",
        help="as for serve, or vLLM's JSON; with --url, a lane. Repeat it. Default: all known to fit",
    )
    parser.add_argument(
        "--depth",
        "--depths",
        type=_listed(options.depth),
        default=[],
        metavar="LIST",
        help="default: 2,4,8,auto",
    )
    parser.add_argument("--max-depth", type=options.count, metavar="N", help="the most that auto may draft")
    sized("concurrency", "requests in flight", _listed(options.count), "LIST")
    sized("num_prompts", "spread evenly over the file")
    sized("max_tokens", "of each answer")
    sized("requests_per_client", "in one trial")
    parser.add_argument("--rounds", type=options.count, default=3, metavar="N", help="at least; default: 3")
    options.add_temperature(parser)
    remote.add_arguments(parser, default_url=False)
    engine_options.add_target_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    from draftlane.tuning.sweep.sheet import to_csv

    settings = _settings(args, vllm_flags)
    output = args.output or files.unused("sweep", ".csv")
    if output.is_file() and output.stat().st_size:
        raise UsageError(f"{output} exists. Delete it, or give -o another name.")
    files.replace(output, "")
    rows: list[Row] = []

    def record(latest: list["Row"]) -> None:
        rows[:] = latest
        files.replace(output, to_csv(rows))

    try:
        asyncio.run(_sweep(args, vllm_flags, settings, record))
    except (KeyboardInterrupt, asyncio.CancelledError):
        log.warning("Stopped. %s", f"{output} has what was measured" if rows else "Nothing was measured")
        return 130
    finally:
        if not rows and output.is_file():
            output.unlink()
    print(_result(rows, output, args.json))
    return 0


def _settings(args: argparse.Namespace, vllm_flags: list[str]) -> "Settings":
    from draftlane.planning.devices import detect
    from draftlane.tuning.sweep.design import SweepPlan
    from draftlane.tuning.sweep.run import Settings

    if not (args.model or args.url):
        raise UsageError("Name a MODEL, or a running deployment with --url.")
    engine_flags = [
        *replace(engine_options.target_args(args, []), hardware=None).target_flags(),
        *vllm_flags,
        *["--max-depth"] * bool(args.max_depth),
    ]
    if args.url and engine_flags:
        raise UsageError(
            f"With --url the engines are already running; drop {engine_flags[0].partition('=')[0]}."
        )
    usual = _ON_A_CPU if (args.hardware or detect()) == Hardware.CPU else _ON_A_GPU
    sizes: dict[str, Any] = {name: getattr(args, name) or value for name, value in usual.items()}
    prompts = workload.read(args, sizes["num_prompts"])
    design = SweepPlan(prompts, sorted(sizes["concurrency"]), args.rounds, sizes["requests_per_client"])
    return Settings(design, args.prompts.stem, sizes["max_tokens"], args.temperature, args.depth)


async def _sweep(
    args: argparse.Namespace,
    vllm_flags: list[str],
    settings: "Settings",
    record: Callable[[list["Row"]], None],
) -> None:
    from draftlane.cli.contenders import contenders
    from draftlane.client import connect
    from draftlane.tuning.sweep.engines import deployed
    from draftlane.tuning.sweep.run import Sweep

    _stop_once_on_signals()
    if args.url:
        async with connect(args.url, args.api_key) as client:
            lanes = await deployed(client, args.model, args.speculate)
            log.warning("While this runs, the depth changes for every client of these lanes")
            await Sweep(lanes, settings).run(record)
    else:
        deepest = max((depth for depth in args.depth if depth != "auto"), default=None)
        found, side_by_side = contenders(args, vllm_flags, args.speculate, deepest)
        await Sweep(found, replace(settings, side_by_side=side_by_side)).run(record)


def _stop_once_on_signals() -> None:
    """A second signal must not interrupt the restoring of a deployment's policy."""
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())


def _result(rows: list["Row"], output: Path, as_json: bool) -> str:
    from draftlane.tuning.sweep.advice import advise
    from draftlane.tuning.sweep.table import cells

    advice = advise(rows)
    if as_json:
        listed = [row.as_json() for row in rows]
        return json.dumps({"file": str(output), "recommendation": asdict(advice), "rows": listed}, indent=2)
    simulated = "These figures are simulated. " * any(row.engine == "sim" for row in rows)
    drawing = f"`draftlane report {shlex.quote(str(output))}` draws this."
    return f"\n{table(cells(rows))}\n\n{simulated}{drawing}\n\n{advice.summary}\n\n  {advice.command}"


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(kind(part.strip()) for part in text.split(",")))
