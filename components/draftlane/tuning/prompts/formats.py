"""Finds the files, tells which format each has, and splits it into records."""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from draftlane.cluster.recording import FORMAT_VERSION
from draftlane.errors import UsageError
from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.json_records import json_records
from draftlane.tuning.prompts.messages import LOOKS_LIKE_JSON
from draftlane.tuning.prompts.prompt import PromptFile
from draftlane.tuning.prompts.sessions import join_sessions
from draftlane.tuning.prompts.table_records import looks_like_table, table_records
from draftlane.tuning.text import BadRecord, decode

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


def read_files(files: Sequence[PromptFile], notes: Notes) -> Iterator[tuple[PromptFile, str, Any]]:
    """Each record after its place. A bad file is an error if it was named, and skipped if it was found."""
    paths = {path.resolve(): (file, path) for file in files for path in _paths(file.path, notes)}
    for file, path in paths.values():
        try:
            records = _records(path, file.field, notes)
        except (OSError, EOFError, zlib.error, BadRecord) as error:
            problem = getattr(error, "strerror", None) or error
            if path == file.path:
                raise UsageError(f"Cannot read {path}: {problem}.") from None
            notes.add("Skipped a file", f"{path} ({problem})")
            continue
        for place, record in records:
            _refuse_later_recording(record, path)
            yield file, f"{path}, {place}" if len(paths) > 1 else place, record


def _refuse_later_recording(record: Any, path: Path) -> None:
    match record:
        case {"version": int(version), "request": _} if version > FORMAT_VERSION:
            problem = f"is a recording of version {version}, and this release reads up to {FORMAT_VERSION}"
            raise UsageError(f"{path} {problem}. Upgrade Draftlane.")


def _paths(given: Path, notes: Notes) -> Iterator[Path]:
    if not given.is_dir():
        yield given
        return
    for path in sorted(filter(Path.is_file, given.rglob("*"))):
        is_list = _suffix(path) == ".txt" and path.parent == given  # Deeper down, agents keep tools' output.
        if (is_list or _suffix(path) in (*_JSON, *_TABLES)) and not path.name.startswith("."):
            yield path
        else:
            notes.add("Skipped a file that is read only if it is named", str(path))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _records(path: Path, field: str | None, notes: Notes) -> list[tuple[str, Any]]:
    """The file's name settles its format only where the content does not."""
    data, suffix = path.read_bytes(), _suffix(path)
    text = decode(gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data)
    if suffix in _JSON or LOOKS_LIKE_JSON.match(text) or not text.strip():
        try:
            return join_sessions(json_records(text, field, suffix in _JSON, notes), notes)
        except BadRecord as error:
            if suffix in _JSON:
                raise
            notes.add("Read as text, though it begins like JSON", f"{path} ({error})")
    if suffix in (".yaml", ".yml"):
        raise BadRecord("line 1", "YAML is not read; give the prompts as JSON Lines, CSV or text")
    lines = io.StringIO(text).readlines()
    if suffix in _TABLES or field or looks_like_table(text):
        return list(table_records(lines, field, notes))
    if suffix not in (".txt", ""):
        notes.add(f"{suffix} is not a known format, so each line is read as one prompt", str(path))
    return [(f"line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
