"""Ends a start as soon as the engine core dies, and says why it died.

vLLM watches the core during its handshake, and again once it serves. If the core dies in between, as when
it refuses its config, vLLM waits ten minutes for it.
"""

import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Coroutine
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from draftlane.engines.vllm import fatal_errors
from draftlane.errors import DraftlaneError

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 3.0
"""How long a core that has reported a fatal error may take to print it and exit."""


class StartWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cores: set[BaseProcess] = set()
        self._failed_at: float | None = None

    async def run(self, start: Coroutine[Any, Any, _Result]) -> _Result:
        """Raises `DraftlaneError` if an engine core dies before `start` has returned."""
        os.environ[fatal_errors.FOLDER] = str(self._folder)
        task = asyncio.create_task(start)
        try:
            while not task.done() and not self._has_failed():
                await asyncio.wait([task], timeout=_POLL_SECONDS)
            if task.done() and task.exception() is None:
                return task.result()
            if cause := self._cause():
                raise DraftlaneError(f"vLLM could not start: {cause}")
            return task.result()
        finally:
            task.cancel()

    def _has_failed(self) -> bool:
        children = multiprocessing.active_children()
        self._cores.update(child for child in children if child.name.startswith("EngineCore"))
        if self._exit_codes():
            return True
        if self._failed_at is None and fatal_errors.read(self._folder, fatal_errors.CORE):
            self._failed_at = time.monotonic()
        return self._failed_at is not None and time.monotonic() - self._failed_at > _EXIT_SECONDS

    def _exit_codes(self) -> list[int]:
        return [code for core in self._cores if (code := core.exitcode) is not None]

    def _cause(self) -> str | None:
        """None if the core is well. A rank's error comes first, as the core's then only points to it."""
        of_core, codes = fatal_errors.read(self._folder, fatal_errors.CORE), self._exit_codes()
        if not of_core and not codes:
            return None
        return fatal_errors.read(self._folder, fatal_errors.RANK) or of_core or _describe_exit(codes[0])


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its engine core was killed by SIGKILL. Check whether the machine ran out of memory."
    if code < 0:
        return f"its engine core was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"its engine core exited with status {code}. Its own error, if it left one, is above."
