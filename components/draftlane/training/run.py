"""Takes a run through its stages, and keeps its record true at every moment, so that it can be killed."""

import logging
import pickle
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from draftlane.errors import DraftlaneError
from draftlane.launcher.supervisor import Supervisor
from draftlane.planning.config import EngineConfig
from draftlane.training.folder import Folder
from draftlane.training.plan import DrafterShape, Scale, seconds_for
from draftlane.training.record import Collected, Job, Record, Trained
from draftlane.tuning.prompts import Prompt

log = logging.getLogger(__name__)

SAVE_SECONDS = 5


@dataclass(frozen=True)
class StageArgs:
    """What a stage's process is told."""

    job: Job
    folder: Folder
    engine: EngineConfig
    """Of the target alone."""
    shape: DrafterShape
    scale: Scale
    prompts: Sequence[Prompt]
    state_bytes: int
    """The most that hidden states may take on disk."""


class StageRunner:
    def __init__(self, args: StageArgs, record: Record, minutes: float) -> None:
        self._args, self._record, self._minutes = args, record, minutes

    def make_drafter(self) -> None:
        folder, record = self._args.folder, self._record
        if record.collected is None:
            log.info("Stage 1 of 3: the target answers, and its hidden states are kept")
            record.collected = Collected.model_validate_json(self._in_child("collect"))
            folder.save(record)
        if record.trained is None:
            answers, tokens = record.collected.answers, record.collected.tokens
            log.info("Stage 2 of 3: training on %s tokens in %s answers", f"{tokens:,}", f"{answers:,}")
            record.trained = Trained.model_validate_json(self._in_child("train"))
            folder.save(record)
        shutil.rmtree(folder.work, ignore_errors=True)

    @contextmanager
    def stage(self, name: str) -> Iterator[tuple[float, Callable[[], None]]]:
        """Yields the deadline by `time.monotonic`, and a function that records the time spent so far."""
        record, start = self._record, time.monotonic()
        before = record.seconds.get(name, 0.0)

        def save_time() -> None:
            record.seconds[name] = round(before + time.monotonic() - start, 1)
            self._args.folder.save(record)

        deadline = start + seconds_for(name, self._minutes, record.seconds)
        save_time()
        try:
            yield deadline, save_time
        finally:
            save_time()

    def _in_child(self, name: str) -> bytes:
        """The stage's result. Its progress goes to our standard error, and all else to its log."""
        work = self._args.folder.work
        args_file, result, log_file = (work / f"{name}.{suffix}" for suffix in ("args", "json", "log"))
        with self.stage(name) as (deadline, save_time), Supervisor(grace_seconds=0) as supervisor:
            work.mkdir(exist_ok=True)
            args_file.write_bytes(pickle.dumps((name, self._args, deadline, result, log_file)))
            child = supervisor.start([sys.executable, "-m", "draftlane.training.stages"], stdin=args_file)
            while (status := child.wait(SAVE_SECONDS)) is None:
                save_time()
        if status == 0:
            return result.read_bytes()
        cause = result.read_text() if status == 1 and result.exists() else _death(status)
        raise DraftlaneError(
            f"{cause.rstrip('.')}. The log is {log_file}; the same command goes on from here."
        )


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The stage was killed, perhaps for lack of memory"
    return f"The stage ended with status {status}"
