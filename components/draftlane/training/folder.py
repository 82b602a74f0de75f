"""The output folder: the drafter at its top, and what only an unfinished run needs in `work`."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from draftlane import files
from draftlane.errors import UsageError
from draftlane.training.record import Job, Record


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def work(self) -> Path:
        return self.path / "work"

    @property
    def states(self) -> Path:
        return self.work / "hidden_states"

    @property
    def sweep(self) -> Path:
        return self.path / "sweep.csv"

    @property
    def card(self) -> Path:
        return self.path / "README.md"

    @property
    def _record(self) -> Path:
        return self.path / "training.json"

    def state_file(self, number: int) -> Path:
        return self.states / f"hs_{number}.safetensors"

    def state_files(self) -> list[Path]:
        """They are numbered without gaps, as the trainer expects."""
        return [self.state_file(number) for number in range(len(list(self.states.glob("hs_*"))))]

    def room(self) -> int:
        """Bytes that hidden states and checkpoints may take, with those already here."""
        return shutil.disk_usage(self.path).free + sum(file.stat().st_size for file in self.state_files())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            handle = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise UsageError(f"Cannot use {self.path}: {error.strerror}. Give -o another folder.") from None
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another run is training in {self.path}. Wait, or change -o.") from None
            yield
        finally:
            os.close(handle)

    def stored_record(self) -> Record | None:
        if not self._record.exists():
            return None
        try:
            return Record.model_validate_json(self._record.read_bytes())
        except (OSError, ValidationError):
            raise UsageError(
                f"{self._record} is damaged, or from a later Draftlane. Give -o a new folder."
            ) from None

    def record_of(self, job: Job) -> Record:
        """The earlier run's, or a new one. A folder that holds anything else is left alone."""
        record = self.stored_record()
        if record is None:
            if any(not file.name.startswith(".") for file in self.path.iterdir()):
                raise UsageError(f"{self.path} is not empty. Give -o a new folder.")
            return Record(job=job)
        for name, value in record.job:
            if value != getattr(job, name):
                flag = "MODEL" if name == "model" else "--" + name.replace("_", "-")
                was = "" if name == "chat_template" else f" ({value})"
                if name in ("prompts", "held_out"):
                    was = ", or with prompts that an earlier release read differently"
                raise UsageError(
                    f"{self.path} holds a run with another {flag}{was}. Repeat that, or give -o a new folder."
                )
        return record

    def save(self, record: Record) -> None:
        files.replace(self._record, record.model_dump_json(indent=2) + "\n")
