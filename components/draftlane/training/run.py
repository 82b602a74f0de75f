"""Takes a run through its stages, and keeps its record true at every moment, so that it can be killed."""

import logging
import pickle
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from draftlane.child_cleanup import signal_at_parents_death
from draftlane.errors import DraftlaneError
from draftlane.training.design import seconds_for
from draftlane.training.order import StageArgs
from draftlane.training.record import Collected, Record, Trained

log = logging.getLogger(__name__)

SAVE_SECONDS = 5


class Run:
    def __init__(self, order: StageArgs, record: Record, minutes: float) -> None:
        self._order, self._record, self._minutes = order, record, minutes

    def make_drafter(self) -> None:
        folder, record = self._order.folder, self._record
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
        """Yields the deadline by `time.monotonic`, and a function that books the time spent so far."""
        record, start = self._record, time.monotonic()
        before = record.seconds.get(name, 0.0)

        def book() -> None:
            record.seconds[name] = round(before + time.monotonic() - start, 1)
            self._order.folder.save(record)

        deadline = start + seconds_for(name, self._minutes, record.seconds)
        book()
        try:
            yield deadline, book
        finally:
            book()

    def _in_child(self, name: str) -> bytes:
        """The stage's result. Its progress goes to our standard error, and all else to its log."""
        work = self._order.folder.work
        order, result, log_file = (work / f"{name}.{suffix}" for suffix in ("order", "json", "log"))
        with self.stage(name) as (deadline, book):
            work.mkdir(exist_ok=True)
            order.write_bytes(pickle.dumps((name, self._order, deadline, result, log_file)))
            with order.open("rb") as given:
                child = subprocess.Popen(
                    [sys.executable, "-m", "draftlane.training.stages"],
                    stdin=given,
                    process_group=0,  # Ctrl-C is ours to handle.
                    preexec_fn=lambda: signal_at_parents_death(signal.SIGKILL),
                )
            try:
                while child.poll() is None:
                    with suppress(subprocess.TimeoutExpired):
                        child.wait(SAVE_SECONDS)
                    book()
            finally:
                child.kill()
                child.wait()
        if child.returncode == 0:
            return result.read_bytes()
        cause = result.read_text() if child.returncode == 1 and result.exists() else _death(child.returncode)
        raise DraftlaneError(
            f"{cause.rstrip('.')}. The log is {log_file}; the same command goes on from here."
        )


def _death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "The stage was killed, perhaps for want of memory"
    return f"The stage ended with status {status}"
