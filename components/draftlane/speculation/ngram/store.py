"""`--ngram-state`: the file in which drafters keep their state, and the thread that writes it.

The workers of a model share one file. Under a lock, each adds the answers that it has finished since it last
wrote, and drops the oldest. So a worker that starts gets the answers of all, and the weights of the latest.
"""

import fcntl
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from draftlane import files
from draftlane.speculation.ngram.state import Answers, State, UnusableState, Vocabulary, decode, encode

log = logging.getLogger(__name__)

SAVE_SECONDS = 300


class StateFile:
    """No method raises for a fault of the disk or the file: the drafter works without its state."""

    def __init__(self, folder: Path, model: str, vocabulary: Vocabulary, capacity: int) -> None:
        """`capacity` is the memory's, in tokens."""
        name = re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:100]
        self.path = folder / f"{name}-{vocabulary.digest[:12]}.ngram"
        self._vocabulary, self._capacity = vocabulary, capacity
        self._unsaved = Answers.of([])

    def load(self) -> State | None:
        try:
            with self._locked():
                state = self._read()
        except OSError as error:
            log.warning("Cannot read %s (%s), so the n-gram drafter starts afresh", self.path, error.strerror)
            return None
        if state is not None:
            return replace(state, answers=state.answers.newest(self._capacity))
        for other in self.path.parent.glob("*.ngram"):
            log.warning("%s is from another model or tokenizer, so this worker leaves it aside", other)
        return None

    def save(self, news: State) -> None:
        """`news` has the answers since the last call. What cannot be written waits for the next."""
        self._unsaved = (self._unsaved + news.answers).newest(self._capacity)
        if not len(self._unsaved.lengths):
            return
        try:
            with self._locked():
                stored = self._read()
                answers = stored.answers + self._unsaved if stored else self._unsaved
                self._write(replace(news, answers=answers.newest(self._capacity)))
        except OSError as error:
            log.warning("Cannot save the n-gram drafter's state in %s (%s)", self.path, error.strerror)
        else:
            self._unsaved = Answers.of([])

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(self.path.with_suffix(".lock"), "w", opener=files.private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _read(self) -> State | None:
        try:
            return decode(self.path.read_bytes(), self._vocabulary)
        except FileNotFoundError:
            return None
        except UnusableState as problem:
            aside = self.path.replace(self.path.with_suffix(".unusable"))
            log.warning("%s %s. It is set aside as %s", self.path, problem, aside.name)
            return None

    def _write(self, state: State) -> None:
        partial = self.path.with_suffix(".partial")
        try:
            with open(partial, "wb", opener=files.private) as file:
                file.writelines(encode(state, self._vocabulary))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)


class Saver:
    """Saves at intervals, in a thread. Copying, hashing and writing all release the GIL, so no step waits."""

    def __init__(self, file: StateFile, take_news: Callable[[], State]) -> None:
        self._file, self._take_news = file, take_news
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ngram-state", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Saves once more, and waits for that."""
        self._closing.set()
        self._thread.join()
        self._file.save(self._take_news())

    def _run(self) -> None:
        while not self._closing.wait(SAVE_SECONDS):
            self._file.save(self._take_news())
