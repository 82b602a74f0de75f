"""The script that is being run, and the environment that it sets up in its checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftlane.errors import DraftlaneError
from draftlane.launcher.options import Options
from draftlane.launcher.output import say, show_command

_COMPONENTS = "DRAFTLANE_COMPONENTS"
"""From launch/lib/launch.sh: a line for each, with its name and command in quotes."""
_BEGAN = "DRAFTLANE_LAUNCH_BEGAN"
"""From the launcher to itself, when it starts over after setup."""


@dataclass(frozen=True)
class Script:
    path: Path
    checkout: Path
    templates: Mapping[str, Sequence[str]]
    """Each component's command line, with placeholders in capitals."""
    began: float
    """By `time.monotonic`."""

    @classmethod
    def from_environment(cls, path: Path, checkout: Path) -> Self:
        lines = os.environ[_COMPONENTS].splitlines()
        templates = {name: command for name, *command in map(shlex.split, lines)}
        return cls(path, checkout, templates, float(os.environ.get(_BEGAN, time.monotonic())))

    @property
    def venv_programs(self) -> Path:
        venv = os.environ.get("DRAFTLANE_VENV") or self.checkout / ".venv"
        return Path(venv, "bin").absolute()

    @property
    def draftlane(self) -> str:
        return installed_elsewhere() or str(self.venv_programs / "draftlane")

    @property
    def python(self) -> str:
        """The one that `draftlane` runs on, or will once setup has made it."""
        elsewhere = installed_elsewhere()
        return _python_of(Path(elsewhere)) if elsewhere else str(self.venv_programs / "python")

    def set_up(self, options: Options) -> None:
        """Makes .venv if need be. A real run then starts over, on the Python that has our packages."""
        if _BEGAN in os.environ:
            del os.environ[_BEGAN], os.environ[_COMPONENTS]
            return
        if options.dry_run:
            say("Dry run: nothing is started")
        if not installed_elsewhere():
            # The simulated engine may pretend to be on any hardware.
            flags = [] if options.is_simulated else ["--hardware", options.hardware]
            self.install("setup.sh", flags, options.dry_run)
            # vLLM looks there for ninja.
            os.environ["PATH"] = os.pathsep.join([str(self.venv_programs), *os.get_exec_path()])
        if not options.dry_run:
            os.execve(self.python, [self.python, *sys.argv], os.environ | {_BEGAN: str(self.began)})

    def install(self, installer: str, flags: Sequence[str], dry_run: bool) -> None:
        """Runs a script of dev/, which explains its own failure."""
        command = ["bash", str(self.checkout / "dev" / installer), *flags]
        if dry_run:
            show_command(command)
        elif status := subprocess.call(command):
            sys.exit(shell_status(status))


def installed_elsewhere() -> str | None:
    """The `draftlane` that the operator wants in place of the one in .venv."""
    named = os.environ.get("DRAFTLANE_COMMAND")
    if not named:
        return None
    command = shutil.which(named)
    if command is None:
        raise DraftlaneError(f"DRAFTLANE_COMMAND={named} is not a program")
    return command


def shell_status(returncode: int) -> int:
    """A shell gives 128 plus the number of the signal that ended a process."""
    return returncode if returncode >= 0 else 128 - returncode


def _python_of(command: Path) -> str:
    """Its virtual environment's, or the one on its first line. A wrapper has neither, and gets ours."""
    programs = command.resolve().parent
    if (programs.parent / "pyvenv.cfg").exists():
        return str(programs / "python")
    shebang = re.match(rb"#!(/\S*/python[\d.]*)\s", command.read_bytes())
    return os.fsdecode(shebang[1]) if shebang else sys.executable
