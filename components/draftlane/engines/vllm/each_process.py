"""What every process that imports vLLM does first: the worker, and all that vLLM starts from it."""

import gc
import logging
import os
import signal
import sys

import psutil

from draftlane.child_cleanup import signal_at_parents_death
from draftlane.engines.vllm.core import fatal_errors

HIDDEN_PACKAGES = "DRAFTLANE_HIDDEN_PACKAGES"
WORKER = "DRAFTLANE_WORKER_PID"

# Warnings that only restate settings which Draftlane chose on purpose, by logger and opening words.
_ROUTINE_WARNINGS = {
    "vllm.config.vllm": (
        "Async scheduling not supported with",
        "Enforce eager set",
        "Inductor compilation was disabled",
        "max_num_scheduled_tokens is set to",
        "Model Runner V2 requires Triton",
    ),
    "vllm.v1.sample.logits_processor": ("min_p and logit_bias parameters",),
    "vllm.engine.arg_utils": ("The global random seed is set to",),
    "vllm.platforms.cpu": ("Triton is not installed", "Reset SSM cache type"),
    "vllm.triton_utils.importing": ("Triton is installed, but doesn't include CPU backend",),
    "vllm.utils.torch_utils": ("OMP_NUM_THREADS=",),
    "vllm.v1.worker.cpu_worker": ("libtcmalloc is not found",),
    "vllm.config.scheduler": ("Using custom scheduler class draftlane.",),
}


def begin() -> None:
    gc.set_threshold(20_000)  # At Python's default, a seventh of vLLM's import goes on collecting.
    for name in filter(None, os.environ.get(HIDDEN_PACKAGES, "").split(",")):
        sys.modules[name] = None  # type: ignore[assignment]
    fatal_errors.keep()
    if os.environ.get("VLLM_LOGGING_LEVEL") == "WARNING":
        for name in _ROUTINE_WARNINGS:
            logging.getLogger(name).addFilter(_is_news)


def die_with_the_worker() -> None:
    """For the engine core and its ranks, which hold the GPU. Helpers such as compilers end by themselves."""
    if "--multiprocessing-fork" in sys.orig_argv and (worker := os.environ.get(WORKER)):
        signal_at_parents_death(signal.SIGKILL)
        if int(worker) not in (ancestor.pid for ancestor in psutil.Process().parents()):  # It came too late.
            os._exit(1)


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith(_ROUTINE_WARNINGS[record.name])
