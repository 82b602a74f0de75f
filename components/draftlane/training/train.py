"""Trains a drafter and measures it, going on from wherever an earlier run in the same folder stopped."""

import asyncio
import logging
from dataclasses import dataclass

from draftlane import files
from draftlane.planning.hardware import GIB
from draftlane.training import card, plan
from draftlane.training.folder import Folder
from draftlane.training.preflight import TrainArgs, prepare, within_the_disk
from draftlane.training.record import Job, Record
from draftlane.training.run import StageArgs, StageRunner
from draftlane.tuning.progress import duration
from draftlane.tuning.prompts import Prompt
from draftlane.tuning.sweep.launched import launched_targets
from draftlane.tuning.sweep.plan import SweepPlan
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import Sweep, SweepConfig
from draftlane.tuning.sweep.sheet import from_csv, to_csv

log = logging.getLogger(__name__)

MEASURED_TOKENS = 128


@dataclass(frozen=True)
class TrainResult:
    folder: Folder
    record: Record
    rows: list[Row]


def train(args: TrainArgs) -> TrainResult:
    stage_args, held_out = prepare(args)
    folder = stage_args.folder
    minutes = stage_args.scale.minutes if args.minutes is None else args.minutes
    with folder.claimed():
        record = folder.record_of(stage_args.job)
        if record.trained is None:
            stage_args = within_the_disk(stage_args)
        _announce(stage_args, record, minutes, len(held_out))
        runner = StageRunner(stage_args, record, minutes)
        runner.make_drafter()
        if not (record.measured and folder.sweep.exists()):
            log.info("Stage 3 of 3: checking the drafter, and serving it on the held-out prompts")
            with runner.stage("measure") as (deadline, _):
                rows = _measure(args, record.job, held_out, deadline)
            files.replace(folder.sweep, to_csv(rows))
            files.replace(
                folder.card, card.model_card(record, stage_args.shape, stage_args.engine.hardware, rows)
            )
            record.measured = True
            folder.save(record)
    return TrainResult(folder, record, from_csv(folder.sweep.read_bytes()))


def _announce(args: StageArgs, record: Record, minutes: float, held_out: int) -> None:
    if record.measured:
        log.info("%s is already trained and measured", args.folder.path)
        return
    job, count = args.job, f"{len(args.prompts):,}"
    work = f"Fine-tuning {job.init}" if job.init else f"Training {job.method}"
    log.info("%s for %s, from %s prompts, with %d held out", work, job.model, count, held_out)
    budget = f"up to {duration(60 * minutes)}"
    spent = sum(record.seconds.values())
    if spent:
        budget += f", of which {duration(spent)} are spent"
    disk = max(0.1, (args.state_bytes + args.shape.checkpoint_bytes) / GIB)
    log.info("Time: %s (--minutes). Disk: at most %.1f GiB in %s", budget, disk, args.folder.path)


def _measure(args: TrainArgs, job: Job, prompts: list[Prompt], deadline: float) -> list[Row]:
    """The new drafter's rows come before those of the one that it began as."""
    config = SweepConfig(
        SweepPlan(prompts, concurrencies=[1], min_rounds=plan.MIN_PROMPTS, requests_per_client=1),
        dataset="held out",
        max_tokens=min(job.max_tokens, MEASURED_TOKENS),
        temperature=job.temperature,
        depths=[plan.PINNED_DEPTH, "auto"],
        deadline=deadline,
    )
    drafters = [f"{job.method}:{name}" for name in (args.output, job.init) if name]
    targets, config = launched_targets(args.engine, drafters, config, as_served=True)
    sweep = Sweep(targets, config)
    asyncio.run(sweep.run(lambda _: None))
    return sweep.rows()
