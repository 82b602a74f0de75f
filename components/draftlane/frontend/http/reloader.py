"""Reads the keys file and the TLS certificate again when they change. A bad one leaves the old in use."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from draftlane.errors import UsageError
from draftlane.frontend.http.auth import Access
from draftlane.frontend.http.keys_file import read_keys_file
from draftlane.frontend.http.listener import Tls

log = logging.getLogger(__name__)

POLL_SECONDS = 1


class Reloader:
    def __init__(self, access: Access, tls: Tls | None) -> None:
        self.access, self._tls = access, tls
        self._context: ssl.SSLContext | None = None
        self._is_asked = asyncio.Event()
        self._sources: dict[str, tuple[Iterable[Path], Callable[[], None]]] = {}
        if access.keys_file:
            self._sources["keys"] = [access.keys_file], self._read_keys
        if tls:
            self._sources["certificate"] = tls.files, self._read_certificate
        self.problems = dict.fromkeys(self._sources, "")
        """Empty for what was read well."""

    @property
    def on_hangup(self) -> Callable[[], None] | None:
        """It reads the files whether or not they look changed. None if there are none."""
        return self._is_asked.set if self._sources else None

    def listening_context(self) -> ssl.SSLContext | None:
        """It hands each new connection to the latest context, which also has the latest authorities."""
        if self._tls is None:
            return None
        listening = self._tls.context()

        def choose(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self._context or listening

        listening.sni_callback = choose
        return listening

    async def run(self) -> None:
        seen: dict[str, object] = {}
        while True:
            is_asked = self._is_asked.is_set()
            self._is_asked.clear()
            for name, (files, read) in self._sources.items():
                stamps = [_stamp(file) for file in files]
                if is_asked or stamps != seen.get(name, [None] * len(stamps)):
                    await self._read(name, read, is_news=name in seen)
                seen[name] = stamps
            with suppress(TimeoutError):
                await asyncio.wait_for(self._is_asked.wait(), POLL_SECONDS)

    async def _read(self, name: str, read: Callable[[], None], is_news: bool) -> None:
        try:
            await asyncio.to_thread(read)
        except UsageError as error:
            self.problems[name] = f"The frontend keeps its old {name}. {error}"
            log.error("%s", self.problems[name])
        else:
            self.problems[name] = ""
            if is_news:
                log.info("The frontend has read its %s again", name)

    def _read_keys(self) -> None:
        assert self.access.keys_file
        self.access = replace(self.access, named_keys=read_keys_file(self.access.keys_file))

    def _read_certificate(self) -> None:
        assert self._tls
        self._context = self._tls.context()


def _stamp(file: Path) -> object:
    """It follows links, which is how Kubernetes swaps a Secret. A pipe has none, as it reads only once."""
    with suppress(OSError):
        if file.is_file():
            status = file.stat()
            return status.st_ino, status.st_size, status.st_ctime_ns
    return None
