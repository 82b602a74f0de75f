"""Tells which format a prompt file has, and splits it into records. Pure."""

import io
import re
from typing import Any

from draftlane.tuning.prompts.json_records import json_records
from draftlane.tuning.prompts.prompt import PromptFile
from draftlane.tuning.prompts.table_records import find_header, table_records, title_lines
from draftlane.tuning.text import BadRecord

Records = list[tuple[str, Any]]
"""Each after its place in the file."""

_LOOKS_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')


def read_records(text: str, file: PromptFile) -> tuple[Records, list[str]]:
    """With warnings for the user. The file's name settles its format only where the content does not."""
    suffix = file.path.suffix.lower()
    if not text.strip():
        return [], []
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return json_records(text, file)
    if suffix in (".yaml", ".yml") and not file.legacy:
        raise BadRecord("line 1", "YAML is not read; give the prompts as JSON Lines, CSV or text")
    lines = io.StringIO(text).readlines()
    if suffix in (".csv", ".tsv") or file.field or _looks_like_table(text):
        return _read_table(lines, file)
    return _read_lines(lines, suffix)


def _looks_like_table(text: str) -> bool:
    """Its first line is single words between delimiters, and one of them names a prompt column."""
    first = text.lstrip().partition("\n")[0].rstrip()
    return " " not in first and find_header([first], None) is not None


def _read_table(lines: list[str], file: PromptFile) -> tuple[Records, list[str]]:
    header = find_header(lines, file.field)
    if header is None and file.field:
        raise BadRecord("line 1", f"no header names a `{file.field}` column; correct or drop --prompt-field")
    if header is None:
        raise BadRecord(
            "line 1", "no header names a `prompt` column; give --prompt-field, or name a plain list .txt"
        )
    notes = []
    if not file.legacy and title_lines(lines, header):
        notes.append(f"The header is line {header.index + 1}, and the text above it is left out")
    return list(table_records(lines, header, file.field)), notes


def _read_lines(lines: list[str], suffix: str) -> tuple[Records, list[str]]:
    notes = []
    if suffix not in (".txt", ""):
        notes.append(f"{suffix} is not a known format, so each line is read as one prompt")
    return [(f"line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip()], notes
