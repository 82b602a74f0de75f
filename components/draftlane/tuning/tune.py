"""Measures drafters and depths against plain decoding, and keeps the rows in a file as they come."""

import logging
from collections.abc import Sequence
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


async def tune(
    server: EngineArgs | Deployment, speculate: Sequence[str], config: SweepConfig, output: Path
) -> list[Row]:
    """`server` is what to start, or what is running. `speculate` names drafters or lanes; with none, all.

    However it ends, `output` has what was measured, and does not exist if that is nothing.
    """
    if output.is_file() and output.stat().st_size:
        raise UsageError(f"{output} exists. Delete it, or give -o another name.")
    files.replace(output, "")  # A place that cannot be written fails now.
    rows: list[Row] = []

    def record(latest: list[Row]) -> None:
        rows[:] = latest
        files.replace(output, to_csv(rows))

    kind = Replay if config.recorded else Sweep
    try:
        if isinstance(server, Deployment):
            async with connect(server.url, server.api_key) as client:
                targets = await deployed_targets(client, server.model, speculate)
                log.warning("While this runs, the depth changes for every client of these lanes")
                await kind(targets, config).run(record)
        else:
            await kind(*launched_targets(server, speculate, config)).run(record)
    finally:
        if not rows and output.is_file():
            output.unlink()
    return rows
