"""Ends a start as soon as the engine core dies, and says why it died.

vLLM watches the core during its handshake, and again once it serves. If the core dies in between, as when
it refuses its config, vLLM waits ten minutes for it.
"""

import asyncio
import multiprocessing
import os
import signal
from collections.abc import Coroutine
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

from draftlane.engines.vllm.core import fatal_errors
from draftlane.errors import DraftlaneError

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0
"""For a failing core to print its traceback, and for vLLM to raise its own error if it has noticed."""
_NO_CAUSE = "Engine core initialization failed"
"""vLLM's error for any death that it notices."""


class StartWatch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._cores: set[BaseProcess] = set()

    async def run(self, start: Coroutine[Any, Any, _Result]) -> _Result:
        """Raises `DraftlaneError` if an engine core dies before `start` has returned."""
        os.environ[fatal_errors.FOLDER] = str(self._folder)
        task = asyncio.create_task(start)
        try:
            while not (task.done() or self._logged_error() or self._exit_codes()):
                await asyncio.wait([task], timeout=_POLL_SECONDS)
            await asyncio.wait([task], timeout=_GRACE_SECONDS)
            if cause := self._cause(task):
                raise DraftlaneError(f"vLLM could not start: {cause}")
            return await task
        finally:
            task.cancel()

    def _cause(self, task: asyncio.Task[Any]) -> str | None:
        """None if the task's own result says more. vLLM stops the core when the worker's side fails."""
        error = task.exception() if task.done() else None
        if logged := self._logged_error():
            return logged
        if isinstance(error, DraftlaneError) and _NO_CAUSE not in str(error):
            return None
        codes = self._exit_codes()
        return _describe_exit(codes[0]) if codes else None

    def _logged_error(self) -> str | None:
        """None until the core has given up. If a rank failed first, the core's error only points to that."""
        of_core = fatal_errors.read(self._folder, fatal_errors.CORE)
        if not of_core:
            return None
        return fatal_errors.read(self._folder, fatal_errors.RANK) or of_core

    def _exit_codes(self) -> list[int]:
        children = multiprocessing.active_children()
        self._cores.update(child for child in children if child.name.startswith("EngineCore"))
        return [code for core in self._cores if (code := core.exitcode) is not None]


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "its engine core was killed by SIGKILL. Check whether the machine ran out of memory."
    if code < 0:
        return f"its engine core was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"its engine core exited with status {code}. Its own error, if it left one, is above."
