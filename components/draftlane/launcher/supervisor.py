"""Starts child processes and leaves none behind, even when this process is killed.

    with Supervisor(grace_seconds=20) as supervisor:
        server = supervisor.start(command, env=env, log=supervisor.folder / "server.log")
        while not is_ready():
            if (status := server.wait(0.2)) is not None:  # In a coroutine, `poll` and sleep.
                raise DraftlaneError(f"The server ended with status {status}")

Each child leads a session of its own. So Ctrl-C reaches only this process, which stops the children in order,
and what a child spawned, such as vLLM's engine core, can be stopped after the child itself is gone.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from draftlane.launcher import watchdog

_CLEANUP_GRACE_SECONDS = 3
"""The most that children get once their supervisor has been killed."""


class Child:
    """A status is as `subprocess` gives it: negative for the signal that ended the process."""

    def __init__(self, process: subprocess.Popen[bytes], on_exit: Callable[["Child"], None]) -> None:
        self.pid = process.pid
        self._process, self._on_exit = process, on_exit

    def poll(self) -> int | None:
        """None while the child runs. By the time that there is a status, all that it spawned has gone too."""
        if self._process.returncode is None and self._process.poll() is not None:
            self._clean_up()
        return self._process.returncode

    def wait(self, seconds: float | None = None) -> int | None:
        """As `poll`, but waits that long for the child to end."""
        if self._process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
                self._clean_up()
        return self._process.returncode

    def _clean_up(self) -> None:
        watchdog.kill_group(self.pid)
        self._on_exit(self)


class Supervisor:
    """Leaving the context stops every child. It blocks until their memory is free."""

    def __init__(self, grace_seconds: float) -> None:
        self.grace_seconds = grace_seconds
        """How long the children get between them, from SIGTERM to SIGKILL. It may change while they stop."""
        self.folder = Path(tempfile.mkdtemp(prefix="draftlane."))
        """Private to this user, and deleted after the children have gone."""
        self._children: list[Child] = []
        cleanup_grace = min(grace_seconds, _CLEANUP_GRACE_SECONDS)
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", watchdog.__file__, str(cleanup_grace), self.folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop(*self._children)
        except BaseException:  # A second Ctrl-C does not wait.
            self.grace_seconds = 0
            self.stop(*self._children)
            raise
        finally:
            self._watchdog.communicate()

    def start(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str] | None = None,
        stdin: Path | None = None,
        log: Path | None = None,
    ) -> Child:
        """`env` is the child's whole environment. Without a `log`, its output goes where ours does."""
        with ExitStack() as files:
            source = files.enter_context((stdin or Path(os.devnull)).open("rb"))
            output = files.enter_context(log.open("wb")) if log else None
            process = subprocess.Popen(
                command, env=env, stdin=source, stdout=output, stderr=output, start_new_session=True
            )
        child = Child(process, on_exit=self._forget)
        self._children.append(child)
        self._tell_watchdog()
        return child

    def stop(self, *children: Child) -> None:
        """The last goes first, so that a frontend drains before its worker, and servers outlive clients."""
        began = time.monotonic()
        running = [child.pid for child in children if child.poll() is None]
        watchdog.stop_groups(running, lambda: time.monotonic() >= began + self.grace_seconds)
        for child in children:
            child.wait()

    def _forget(self, child: Child) -> None:
        self._children.remove(child)
        self._tell_watchdog()

    def _tell_watchdog(self) -> None:
        assert self._watchdog.stdin is not None
        line = " ".join(str(child.pid) for child in self._children) + "\n"
        with suppress(BrokenPipeError):  # Someone has killed it, which is no reason to stop serving.
            self._watchdog.stdin.write(line.encode())
