"""Drops from stderr what native code prints although nothing is amiss. `DRAFTLANE_LOG=debug` keeps it.

Dynamo logs every request whatever its level. No setting turns that off, so the filter sits on the descriptor.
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
    " tower_http::trace::on_failure: ",  # The frontend retries, and counts what reaches a client.
    "NUMA binding: Using MEMBIND",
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
