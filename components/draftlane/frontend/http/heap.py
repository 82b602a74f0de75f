"""Gives back the memory that a very large request has freed. glibc would keep hundreds of megabytes."""

import asyncio
import ctypes

VERY_LARGE_BYTES = 2**24
"""Held by one request. Tokenizing its prompt took several times as much."""
_DELAY_SECONDS = 2

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class HeapTrimmer:
    def __init__(self) -> None:
        self._is_due = False

    def on_request_end(self, held_bytes: int) -> None:
        """The delay lets the request's objects go, and makes one trim of many."""
        if held_bytes > VERY_LARGE_BYTES and _malloc_trim and not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._trim)

    def _trim(self) -> None:
        assert _malloc_trim
        self._is_due = False
        asyncio.get_running_loop().run_in_executor(None, _malloc_trim, 0)
