"""`draftlane tune`"""

import argparse
import asyncio
import json
import logging
import shlex
import signal
from collections.abc import Callable, Coroutine
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from draftlane import files
from draftlane.cli import engine_options, options, remote, workload
from draftlane.cli.table import table
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.planning.devices import detect
from draftlane.planning.flags import Flags
from draftlane.planning.hardware import Hardware
from draftlane.tuning.prompts import read_prompts, spread
from draftlane.tuning.replay import traffic
from draftlane.tuning.replay.run import replay_config
from draftlane.tuning.sweep.advice import advise
from draftlane.tuning.sweep.deployed import Deployment
from draftlane.tuning.sweep.plan import SweepPlan
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import SweepConfig
from draftlane.tuning.sweep.table import cells
from draftlane.tuning.tune import tune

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
    workload.add_files(parser, "--replay", "traffic from `--record`, to send at its own pace and settings")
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
    options.add_count(parser, "--max-depth", "the most that auto may draft")
    parser.add_argument(
        "--mix-ngram",
        action="store_true",
        help="also measure each model drafter with n-gram beside it; on where --speculate is not given",
    )
    sized("concurrency", "requests in flight", _listed(options.count), "LIST")
    sized("num_prompts", "spread evenly over the file")
    sized("max_tokens", "of each answer")
    sized("requests_per_client", "in one trial")
    options.add_count(parser, "--rounds", "at least", default=3)
    options.add_temperature(parser)
    parser.set_defaults(temperature=None)  # A replay keeps each request's own.
    remote.add_arguments(parser, default_url=False)
    engine_options.add_target_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    output = args.output or files.unused("sweep", ".csv")
    server = _server(args, vllm_flags)
    config = _replay_config(args) if args.replay else _sweep_config(args)
    tuning = tune(server, args.speculate, replace(config, depths=args.depth), output)
    try:
        rows = asyncio.run(_until_stopped(tuning))
    except (KeyboardInterrupt, asyncio.CancelledError):
        kept = f"{output} has what was measured" if output.is_file() else "Nothing was measured"
        log.warning("Stopped. %s", kept)
        return 130
    print(_as_json(rows, output) if args.json else _as_text(rows, output))
    return 0


def _server(args: argparse.Namespace, vllm_flags: Flags) -> EngineArgs | Deployment:
    if not (args.model or args.url):
        raise UsageError("Name a MODEL, or a running deployment with --url.")
    engine = replace(
        engine_options.target_args(args, vllm_flags),
        max_depth=args.max_depth,
        mix_ngram=args.mix_ngram or None,
    )
    if not args.url:
        return engine
    given = replace(engine, hardware=None).to_flags()  # --hardware still picks the default sizes.
    if given:
        raise UsageError(f"With --url the engines are already running; drop {given[0].partition('=')[0]}.")
    return Deployment(args.url, args.api_key, args.model)


def _sweep_config(args: argparse.Namespace) -> SweepConfig:
    defaults = _ON_A_CPU if (args.hardware or detect()) == Hardware.CPU else _ON_A_GPU
    sizes: dict[str, Any] = {name: getattr(args, name) or value for name, value in defaults.items()}
    sources = workload.prompt_files(args)
    prompts = spread(read_prompts(*sources), sizes["num_prompts"])
    plan = SweepPlan(prompts, sorted(sizes["concurrency"]), args.rounds, sizes["requests_per_client"])
    return SweepConfig(plan, sources[0].path.stem, sizes["max_tokens"], args.temperature or 0)


def _replay_config(args: argparse.Namespace) -> SweepConfig:
    for name in ("prompts", "prompt_field", "raw", "concurrency", "requests_per_client"):
        if getattr(args, name):
            raise UsageError(f"--replay has its own requests and load; drop --{name.replace('_', '-')}.")
    recorded = traffic.busiest(traffic.read_recording(args.replay, args.model), args.num_prompts)
    recorded = [traffic.limited(each, args.max_tokens, args.temperature) for each in recorded]
    return replay_config(recorded, args.replay[0].resolve().stem, args.rounds)


async def _until_stopped(tuning: Coroutine[Any, Any, list[Row]]) -> list[Row]:
    task = asyncio.create_task(tuning)

    def stop() -> None:
        if not task.cancelling():  # A second signal must not interrupt the restoring of a policy.
            task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    return await task


def _as_json(rows: list[Row], output: Path) -> str:
    fields = {
        "file": str(output),
        "recommendation": asdict(advise(rows)),
        "rows": [row.as_json() for row in rows],
    }
    return json.dumps(fields, indent=2)


def _as_text(rows: list[Row], output: Path) -> str:
    advice = advise(rows)
    note = f"`draftlane report {shlex.quote(str(output))}` draws this."
    parts = [table(cells(rows)), note, "\n".join(advice.details()), advice.summary, f"  {advice.command}"]
    return "\n" + "\n\n".join(part for part in parts if part)


def _listed(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(kind(part.strip()) for part in text.split(",")))
