"""`draftlane train`"""

import argparse
import asyncio
import hashlib
import json
import logging
import signal
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from draftlane import files
from draftlane.cli import engine_options, options, workload
from draftlane.cli.contenders import baseline, contenders
from draftlane.cli.table import table
from draftlane.engines.vllm.checks import check
from draftlane.engines.vllm.context import CheckContext
from draftlane.engines.vllm.flags import VllmFlags
from draftlane.errors import DraftlaneError, UsageError
from draftlane.planning.checkpoints.checkpoint import Checkpoint
from draftlane.planning.finding import raise_errors
from draftlane.planning.hardware import GIB
from draftlane.speculation.methods import Method, Speculation
from draftlane.training import card, design
from draftlane.training.folder import Folder
from draftlane.training.order import StageArgs
from draftlane.training.record import Job, Record
from draftlane.training.run import Run
from draftlane.tuning.progress import duration
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.sweep.design import SweepPlan
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import Settings, Sweep
from draftlane.tuning.sweep.sheet import from_csv, to_csv
from draftlane.tuning.sweep.table import cells

log = logging.getLogger(__name__)

PINNED_DEPTH = 3
MEASURED_TOKENS = 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def default(name: str) -> str:
        return (
            f"default: {getattr(design.ON_A_CPU, name)} on a CPU, {getattr(design.ON_A_GPU, name)} on a GPU"
        )

    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    workload.add_arguments(parser, required=True)
    parser.add_argument(
        "--method", choices=list(map(str, design.METHODS)), default="eagle3", help="default: eagle3"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="new, or of a run to go on with"
    )
    parser.add_argument("--minutes", type=options.amount, metavar="N", help=f"in all; {default('minutes')}")
    parser.add_argument(
        "--held-out", type=Path, metavar="FILE", help="prompts to measure on; default: some of --prompts"
    )
    parser.add_argument(
        "--max-tokens", type=options.count, metavar="N", help=f"of each answer; {default('max_tokens')}"
    )
    options.add_temperature(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    engine_options.add_target_arguments(parser)
    parser.set_defaults(max_depth=None)


def run(args: argparse.Namespace, vllm_flags: list[str]) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    order, held_out = _order(args, vllm_flags)
    folder = order.folder
    with folder.claimed():
        record = folder.record_of(order.job)
        minutes = order.scale.minutes if args.minutes is None else args.minutes
        if record.trained is None:
            order = _within_the_disk(order)
        _announce(order, record, minutes, len(held_out))
        training = Run(order, record, minutes)
        try:
            training.make_drafter()
            if not (record.measured and folder.sweep.exists()):
                rows = _measure(args, vllm_flags, training, order.job, held_out)
                files.replace(folder.sweep, to_csv(rows))
                text = card.model_card(record, order.shape, order.plan.hardware, rows)
                files.replace(folder.path / "README.md", text)
                record.measured = True
                folder.save(record)
        except KeyboardInterrupt:
            log.warning("Stopped. The same command goes on from here")
            return 130
    print(_result(folder, record, args.json))
    return 0


def _order(args: argparse.Namespace, vllm_flags: list[str]) -> tuple[StageArgs, list[Prompt]]:
    """With the held-out prompts. Whatever can be seen to fail, fails here."""
    if find_spec("speculators") is None:
        raise DraftlaneError(
            "Training needs `speculators`. Run `bash dev/setup.sh --train`, or install the `train` extra."
        )
    if args.role != "agg":
        raise UsageError("Training runs one whole engine; drop --role.")
    for name in ("kv-transfer-config", "scheduler-cls", "worker-extension-cls"):
        if name in VllmFlags.parse(vllm_flags):
            raise UsageError(f"Collecting hidden states takes its own --{name}; drop yours until you serve.")
    prompts = workload.read_file(args.prompts, args.raw)
    given = workload.read_file(args.held_out, args.raw) if args.held_out else None
    review, setup = baseline(args, vllm_flags)
    method = Method(args.method)
    if not args.skip_check:
        _refuse_what_would_not_serve(setup, method, str(args.output))

    scale = design.scale_for(setup.hardware)
    training, held_out = design.split(prompts, given, scale.held_out)
    model = Path(review.config.model)
    job = Job(
        model=str(model.resolve()) if model.is_dir() else review.config.model,
        revision=setup.flags.text("revision"),
        method=method,
        prompts=_digest(training),
        held_out=_digest(held_out),
        chat_template=args.chat_template and args.chat_template.read_text(),
        max_tokens=args.max_tokens or scale.max_tokens,
        temperature=args.temperature,
    )
    shape = design.shape_for(setup.served, method, scale)
    most = design.most_state_bytes(training, job.max_tokens, shape)
    return StageArgs(job, Folder(args.output), review.config, shape, scale, training, most), held_out


def _refuse_what_would_not_serve(setup: CheckContext, method: Method, name: str) -> None:
    """The drafter has no files yet, so only the rules about target, method and hardware can object."""
    speculation = Speculation(method, name, PINNED_DEPTH, PINNED_DEPTH, {})
    raise_errors(check(replace(setup, speculation=speculation, drafter=Checkpoint(name))))


def _digest(prompts: Sequence[Prompt]) -> str:
    return hashlib.sha256("\n".join(map(design.text_of, prompts)).encode()).hexdigest()[:16]


def _within_the_disk(order: StageArgs) -> StageArgs:
    room, needed = order.folder.room(), order.shape.checkpoint_bytes
    if room < 2 * needed:
        raise DraftlaneError(
            f"{order.folder.path} has {room / GIB:.1f} GiB free, and this takes at least "
            f"{2 * needed / GIB:.1f}. Give -o a folder on a larger disk."
        )
    allowed = int(0.8 * (room - needed))
    if allowed < order.state_bytes:
        log.warning("The disk may not hold every answer, so collecting stops at %.1f GiB", allowed / GIB)
    return replace(order, state_bytes=min(order.state_bytes, allowed))


def _announce(order: StageArgs, record: Record, minutes: float, held_out: int) -> None:
    if record.measured:
        log.info("%s is already trained and measured", order.folder.path)
        return
    job, spent = order.job, sum(record.seconds.values())
    count = f"{len(order.prompts):,}"
    log.info("Training %s for %s, from %s prompts, with %d held out", job.method, job.model, count, held_out)
    time_ = f"up to {duration(60 * minutes)}" + f", of which {duration(spent)} are spent" * bool(spent)
    disk = max(0.1, (order.state_bytes + order.shape.checkpoint_bytes) / GIB)
    log.info("Time: %s (--minutes). Disk: at most %.1f GiB in %s", time_, disk, order.folder.path)


def _measure(
    args: argparse.Namespace, vllm_flags: list[str], training: Run, job: Job, prompts: list[Prompt]
) -> list[Row]:
    log.info("Stage 3 of 3: checking the drafter, and serving it on the held-out prompts")
    with training.stage("measure") as (deadline, _):
        found, side_by_side = contenders(args, vllm_flags, [f"{job.method}:{args.output}"], PINNED_DEPTH)
        settings = Settings(
            SweepPlan(prompts, concurrencies=[1], least_rounds=design.LEAST_PROMPTS, requests_per_client=1),
            "held out",
            min(job.max_tokens, MEASURED_TOKENS),
            job.temperature,
            [PINNED_DEPTH, "auto"],
            side_by_side,
            deadline,
        )
        sweep = Sweep(found, settings)
        asyncio.run(sweep.run(lambda _: None))
    return sweep.rows()


def _result(folder: Folder, record: Record, as_json: bool) -> str:
    rows = from_csv(folder.sweep.read_bytes())
    if as_json:
        listed = [row.as_json() for row in rows]
        made = {"drafter": str(folder.path), "command": card.serve_line(rows), "rows": listed}
        return json.dumps(made | {"training": record.model_dump(mode="json")}, indent=2)
    pays = any((row.speedup or 0) > 1 for row in rows if row.n)
    verdict = "" if pays else " It does not pay yet: give a new run more --minutes, or more prompts."
    return (
        f"\n{table(cells(rows))}\n\n{card.acceptance(rows)}{verdict}\n"
        f"The model card is {folder.path / 'README.md'}. To serve it:\n\n  {card.serve_line(rows)}"
    )
