"""Carries the error that ends an engine core or one of its ranks to the worker. vLLM only logs it."""

import logging
import os
from contextlib import suppress
from pathlib import Path

FOLDER = "DRAFTLANE_FATAL_ERRORS"
"""Set by the worker. The folder gets a file for each logger below, which holds its first such error."""

RANK = "vllm.v1.executor.multiproc_executor"
CORE = "vllm.v1.engine.core"
_FATAL = ("EngineCore failed", "EngineCore encountered", "WorkerProc failed", "WorkerProc hit")


def keep() -> None:
    for name in (RANK, CORE):
        logging.getLogger(name).addFilter(_write_if_fatal)


def read(folder: Path, logger: str) -> str | None:
    try:
        return (folder / logger).read_text(errors="replace")
    except FileNotFoundError:
        return None


def _write_if_fatal(record: logging.LogRecord) -> bool:
    folder = os.environ.get(FOLDER)
    if folder and record.exc_info and str(record.msg).startswith(_FATAL):
        error = record.exc_info[1]
        with suppress(OSError), Path(folder, record.name).open("x", errors="replace") as file:
            file.write(f"{type(error).__name__}: {error}".strip())
    return True
