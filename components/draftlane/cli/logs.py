"""Log settings for Draftlane and for the libraries under it."""

import logging
import os
import sys

from draftlane.errors import UsageError

LEVELS = ("debug", "info", "warning", "error")


def configure() -> None:
    """Call before Dynamo is imported, which is when it reads its settings."""
    level = os.environ.get("DRAFTLANE_LOG", "").lower() or "info"
    if level not in LEVELS:
        raise UsageError(f"DRAFTLANE_LOG is {level!r}; use one of {', '.join(LEVELS)}.")
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("draftlane").setLevel(level.upper())
    # On the request path Dynamo logs each client's mistake as several errors, which can quote the prompt.
    quiet = "off,dynamo_llm::discovery=error,dynamo_runtime::discovery=error,dynamo_runtime::transports=error"
    os.environ.setdefault("DYN_LOG", "info" if level == "debug" else quiet)
    os.environ.setdefault("DYN_SDK_DISABLE_ANSI_LOGGING", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::FutureWarning")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
