"""`--record`: writes requests and their answers to a folder, in a thread that no request waits for."""

import codecs
import logging
import os
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import msgspec

from draftlane import files
from draftlane.cluster.recording import Choice, RecordedRequest, RecordedResponse, Usage
from draftlane.errors import UsageError
from draftlane.frontend.http.exchange import Exchange
from draftlane.frontend.teams.team import Tenant

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 2**26
"""If the disk is this far behind, the next requests are left out."""
_IDENTITIES = ("user", "safety_identifier", "cache_salt", "prompt_cache_key")
_SAMPLE_STEPS = 2**20


@dataclass(frozen=True)
class RecordSettings:
    folder: Path
    sample: float
    max_bytes: int

    def prepare(self) -> None:
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make --record {self.folder}: {error.strerror}.") from None
        if not os.access(self.folder, os.W_OK | os.X_OK):
            raise UsageError(f"Cannot write in --record {self.folder}. Choose a folder of your own.")


class Recorder:
    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self._path = settings.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:8]}.jsonl"
        self._writer = ThreadPoolExecutor(1, "record")
        self._queued_bytes = self._handled_bytes = 0
        """Each has one thread that adds to it."""
        self.problem = ""
        """Why the last request was left out, if it was."""

    def wants(self, tenant: Tenant, conversation: int | None) -> bool:
        """A conversation is recorded whole or not at all, also by several frontends."""
        draw = random.random() if conversation is None else conversation % _SAMPLE_STEPS / _SAMPLE_STEPS
        return tenant.caller.team.record and draw < self._settings.sample

    def add(self, exchange: Exchange, tenant: Tenant, body: bytes, choices: Sequence[Choice]) -> None:
        record = exchange.record
        recorded = RecordedRequest(
            id=record.id,
            arrived=time.time() - record.age_seconds,
            path=exchange.path,
            tenant=tenant.digest or "",
            key_name=record.key_name,
            lane=record.lane or "",
            request={},
            response=RecordedResponse(list(choices), Usage(record.prompt_tokens, record.completion_tokens)),
        )
        if self._queued_bytes - self._handled_bytes < MAX_PENDING_BYTES:
            size = len(body) + sum(len(choice.text) for choice in choices)
            self._queued_bytes += size
            self._writer.submit(self._write, recorded, body, size)
        else:
            self._note("the disk is too slow. Lower --record-sample")

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, recorded: RecordedRequest, body: bytes, queued_bytes: int) -> None:
        try:
            recorded.request = _without_identities(msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8)))
            line = msgspec.json.encode(recorded) + b"\n"
            size = sum(file.stat().st_size for file in self._settings.folder.glob("*.jsonl"))
            if size + len(line) > self._settings.max_bytes:
                self._note("the folder is at --record-max-size. Move its files away, or raise that")
            else:
                self._append(line)
                self._note("")
        except (OSError, msgspec.MsgspecError) as error:
            self._note(str(error))
        finally:
            self._handled_bytes += queued_bytes

    def _append(self, line: bytes) -> None:
        """The file is opened each time, so it can be moved away. A line that does not fit is taken back."""
        with open(self._path, "ab", buffering=0, opener=files.private) as file:
            end = file.tell()
            if file.write(line) < len(line):
                with suppress(OSError):
                    file.truncate(end)
                raise OSError("the disk is full")

    def _note(self, cause: str) -> None:
        problem = cause and f"Requests are not being recorded in {self._settings.folder}: {cause}."
        if problem and problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def _without_identities(request: dict[str, Any]) -> dict[str, Any]:
    if isinstance(request.get("metadata"), dict):
        request["metadata"].pop("user_id", None)
    return {name: value for name, value in request.items() if name not in _IDENTITIES}
