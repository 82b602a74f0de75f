"""`draftlane train`"""

import argparse
import json
import logging
import signal
from pathlib import Path

from draftlane.cli import engine_options, options, workload
from draftlane.cli.table import table
from draftlane.planning.flags import Flags
from draftlane.speculation.methods import Method
from draftlane.training import card, plan
from draftlane.training.preflight import TrainArgs
from draftlane.training.train import TrainResult, train
from draftlane.tuning.prompts import PromptFile
from draftlane.tuning.sweep.table import cells

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def default(name: str) -> str:
        return f"default: {getattr(plan.ON_A_CPU, name)} on a CPU, {getattr(plan.ON_A_GPU, name)} on a GPU"

    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    workload.add_arguments(parser, required=True)
    parser.add_argument(
        "--method", choices=list(map(str, plan.METHODS)), help="default: that of --init, or eagle3"
    )
    parser.add_argument("--init", metavar="DRAFT", help="a drafter to fine-tune: a hub name or a folder")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="new, or of a run to go on with"
    )
    parser.add_argument(
        "--minutes",
        type=options.amount,
        metavar="N",
        help=f"in all, but a few at least; {default('minutes')}",
    )
    workload.add_files(parser, "--held-out", "prompts to measure on (default: some of --prompts)")
    options.add_count(parser, "--max-tokens", f"of each answer; {default('max_tokens')}")
    options.add_temperature(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    engine_options.add_target_arguments(parser)


def run(args: argparse.Namespace, vllm_flags: Flags) -> int:
    train_args = TrainArgs(
        engine=engine_options.target_args(args, vllm_flags),
        prompts=workload.prompt_files(args),
        output=args.output,
        method=Method(args.method) if args.method else None,
        init=args.init,
        held_out=[PromptFile(path, args.prompt_field, args.raw) for path in args.held_out],
        minutes=args.minutes,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = train(train_args)
    except KeyboardInterrupt:
        log.warning("Stopped. The same command goes on from here")
        return 130
    print(_as_json(result) if args.json else _as_text(result))
    return 0


def _as_json(result: TrainResult) -> str:
    fields = {
        "drafter": str(result.folder.path),
        "command": card.serve_line(result.rows),
        "canary_command": card.canary_line(result.rows),
        "gain_over_init": card.gain_over_init(result.rows),
        "rows": [row.as_json() for row in result.rows],
        "training": result.record.model_dump(mode="json"),
    }
    return json.dumps(fields, indent=2)


def _as_text(result: TrainResult) -> str:
    rows = result.rows
    verdict = card.acceptance(rows) + card.comparison(rows)
    gain = card.gain_over_init(rows)
    pays = any(row.speedup and row.speedup > 1 for row in rows if row.n)
    if not pays or (gain is not None and gain <= 1):
        peer = "the drafter that it began as" if pays else "plain decoding"
        verdict += f" It is no faster than {peer} yet: give a new run more --minutes, or more prompts."
    how = f"To serve it:\n\n  {card.serve_line(rows)}"
    if gain is not None:
        how += f"\n\nTo try it on 5% of a running cluster's traffic:\n\n  {card.canary_line(rows)}"
    return f"\n{table(cells(rows))}\n\n{verdict}\nThe model card is {result.folder.card}. {how}"
