"""Drops from stderr what Dynamo and vLLM print although nothing is amiss. `DRAFTLANE_LOG=debug` keeps it.

No setting of theirs does this: Dynamo logs every request whatever its level, and silencing vLLM's warnings
would hide those that matter. The filter sits on the descriptor, so it covers native code and children.
"""

import atexit
import logging
import os
import re
import sys
import threading
from contextlib import suppress

_HARMLESS = (
    " request_span: ",
    # vLLM's remarks on what Draftlane itself chose.
    "Using custom scheduler class",
    "Enforce eager set",
    "Inductor compilation was disabled",
    "The global random seed is set",
    "Async scheduling not supported with",
    "max_num_scheduled_tokens is set to",
    "min_p and logit_bias parameters won't work",
    "leaving Torch threads at",
    # What it says on every CPU.
    "Triton is installed, but doesn't include CPU backend",
    "triton-cpu is expected on x86",
    "Model Runner V2 requires Triton; using the V1",
    "Reset SSM cache type",
    "NUMA binding: Using MEMBIND",
    "libtcmalloc is not found",
    "omp_set_nested routine deprecated",
)
_LINES = re.compile(rb"^.*(?:%s).*\n" % "|".join(map(re.escape, _HARMLESS)).encode(), re.MULTILINE)
_STDERR = 2


class _Filter(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._real = os.dup(_STDERR)
        self._source, sink = os.pipe()
        os.dup2(sink, _STDERR)
        os.close(sink)

    def run(self) -> None:
        # A log line is one write, and a read takes all that the pipe holds, so no line is cut in two.
        while data := os.read(self._source, 1 << 20):
            data = _LINES.sub(b"", data)
            with suppress(OSError):  # Whoever read our stderr has left. Writers must not block on that.
                while data:
                    data = data[os.write(self._real, data) :]

    def finish(self) -> None:
        sys.stderr.flush()
        os.dup2(self._real, _STDERR)
        self.join(timeout=1)


def mute() -> None:
    if not logging.getLogger("draftlane").isEnabledFor(logging.DEBUG):
        _Filter().start()
        atexit.register(flush)


def flush() -> None:
    """Let through what is still in the pipe. Call it before `os._exit`."""
    for thread in threading.enumerate():
        if isinstance(thread, _Filter):
            thread.finish()
