"""The launcher's command line: `TOPOLOGY SCRIPT [FLAG...]`, or `hardware [KIND]` for dev/setup.sh."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from secrets import token_hex

from draftlane.engines.vllm.command_line.config_file import with_config_file
from draftlane.engines.vllm.command_line.secrets import split_secrets
from draftlane.errors import DraftlaneError, UsageError
from draftlane.launcher import dry_run
from draftlane.launcher.options import (
    NARGS,
    NODE_FLAGS,
    SECRETS,
    Options,
    choose_hardware,
    parse_options,
    read_words,
)
from draftlane.launcher.output import say
from draftlane.launcher.script import Script
from draftlane.launcher.topologies import TOPOLOGIES
from draftlane.planning.flags import Flags


def main(checkout: Path) -> int:
    # Until there are children to stop, these end the launcher as they would a shell: without a traceback.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    command, *words = sys.argv[1:]
    try:
        if command == "hardware":
            print(choose_hardware(*words))
            return 0
        return _launch(command, Script.from_environment(Path(words[0]), checkout), words[1:])
    except DraftlaneError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1


def _launch(topology: str, script: Script, words: list[str]) -> int:
    flags = _with_config_file(read_words(words))
    _hide_secrets(flags)
    options = parse_options(flags)
    if topology != "disaggregated":
        options.refuse(NODE_FLAGS, "is for disagg_spec_decoding.sh")
    if topology != "speculating" and options.framework != "vllm":
        raise UsageError(f"--framework {options.framework} is for agg_spec_decoding.sh")
    plan = TOPOLOGIES[topology](script, options)
    if options.dry_run:
        dry_run.check_flags(options)
        dry_run.show(plan, options)
        return 0
    _ensure_own_key(options)
    try:
        from draftlane.launcher.run import run
    except ModuleNotFoundError as error:
        raise DraftlaneError(
            f"{sys.executable} has no {error.name}; set PYTHON to the Python that Draftlane is installed in"
        ) from None
    return run(plan, options, script.began)


def _ensure_own_key(options: Options) -> None:
    """The launcher asks the frontend what is ready, so it needs a key wherever clients do."""
    key = os.environ.get("DRAFTLANE_API_KEY") or os.environ.get("VLLM_API_KEY")
    if not key and options.value("--api-keys-file"):
        key = token_hex()
    if key:
        os.environ["DRAFTLANE_API_KEY"] = key


def _with_config_file(flags: Flags) -> Flags:
    """Without PyYAML the file has to wait: a real run starts over on the Python that setup makes."""
    if find_spec("yaml") is None and "config" in flags:
        say(f"{sys.executable} has no PyYAML, so --config is read only after setup")
        return flags
    return with_config_file(flags, NARGS)


def _hide_secrets(flags: Flags) -> None:
    """Replaces this process with the same command, if its arguments hold a secret."""
    kept, secrets = split_secrets(flags, SECRETS)
    if secrets:
        launcher = sys.argv[:3]
        os.execve(sys.executable, [sys.executable, *launcher, *kept.argv], os.environ | secrets)
