"""Measures drafters and depths against plain decoding, and keeps the rows in a file as they come."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from draftlane import files
from draftlane.client import connect
from draftlane.errors import UsageError
from draftlane.planning.args import EngineArgs
from draftlane.tuning.replay.run import Replay
from draftlane.tuning.sweep.deployed import Deployment, deployed_targets
from draftlane.tuning.sweep.launched import launched_targets
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.run import Sweep, SweepConfig
from draftlane.tuning.sweep.sheet import to_csv

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneArgs:
    server: EngineArgs | Deployment
    """What to start, without its drafter, or what is already running."""
    speculate: Sequence[str]
    """Drafters, or a deployment's lanes. None given: all."""
    sweep: SweepConfig
    output: Path


async def tune(args: TuneArgs) -> list[Row]:
    """However it ends, `output` has what was measured, and does not exist if that is nothing."""
    output = args.output
    if output.is_file() and output.stat().st_size:
        raise UsageError(f"{output} exists. Delete it, or give -o another name.")
    files.replace(output, "")  # A place that cannot be written fails now.
    rows: list[Row] = []

    def record(latest: list[Row]) -> None:
        rows[:] = latest
        files.replace(output, to_csv(rows))

    try:
        await _sweep(args, record)
    finally:
        if not rows and output.is_file():
            output.unlink()
    return rows


async def _sweep(args: TuneArgs, record: Callable[[list[Row]], None]) -> None:
    kind = Replay if args.sweep.recorded else Sweep
    if isinstance(args.server, Deployment):
        async with connect(args.server.url, args.server.api_key) as client:
            targets = await deployed_targets(client, args.server.model, args.speculate)
            log.warning("While this runs, the depth changes for every client of these lanes")
            await kind(targets, args.sweep).run(record)
    else:
        targets, config = launched_targets(args.server, args.speculate, args.sweep)
        await kind(targets, config).run(record)
