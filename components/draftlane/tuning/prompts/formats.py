"""Splits the bytes of a prompt file into records, each with its place in the file. Pure."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from draftlane.tuning.prompts.records import CONVERSATION_FIELDS, PROMPT_FIELDS, BadRecord, is_message

Records = Iterator[tuple[str, Any]]

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # It begins with UTF-16's, so it is tried first.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_BINARY = {b"PAR1": "Parquet", b"PK\x03\x04": "a workbook or a zip archive", b"\x1f\x8b": "compressed"}
_LOOKS_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_SPACE = re.compile(r"[\s\ufeff]*")  # Joining files with `cat` leaves their marks between records.
_COMMA = re.compile(r"\s*,?\s*")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MOST_TITLE_LINES = 20


def decode(data: bytes) -> str:
    """The text, without a byte order mark, and with every line ending as LF."""
    for magic, kind in _BINARY.items():
        if data.startswith(magic):
            raise BadRecord("line 1", f"the file is {kind}; give it as JSON Lines, CSV or text")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "ignore").count("\n") + 1
        raise BadRecord(f"line {line}", f"the text is not {encoding.upper()}; save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadRecord(f"line {line}", "text has no NUL bytes; remove them, or save UTF-16 as UTF-8")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def records(text: str, suffix: str) -> Records:
    """The file's name settles its format only where the content does not."""
    if not text.strip():
        return iter(())
    if suffix in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        return _json_records(text)
    lines = io.StringIO(text).readlines()
    if suffix in (".csv", ".tsv") or _looks_like_table(text):
        if header := _find_header(lines):
            return _table_records(lines, *header)
        raise BadRecord("line 1", "no header names a `prompt` column; add one, or name a plain list .txt")
    return ((f"line {number}", line.strip()) for number, line in enumerate(lines, start=1) if line.strip())


def _json_records(text: str) -> Records:
    """Any run of JSON values: JSON Lines, one array, or objects that each take several lines."""
    line, counted = 1, 0
    try:
        for start, value in _json_values(text):
            line, counted = line + text.count("\n", counted, start), start
            if (listed := _wrapped(value)) is None:
                yield f"line {line}", value
            else:
                yield from ((f"record {number}", record) for number, record in enumerate(listed, start=1))
    except RecursionError:
        raise BadRecord(f"after line {line}", "the JSON is nested too deeply") from None


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each record and its offset. An array stands for its items, unless it is one conversation."""
    decoder = json.JSONDecoder()
    end = 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that was cut short is noticed only on the next one.
            first = text.count("\n", 0, start) + 1
            found = text[error.pos : error.pos + 12]
            where = f"line {error.lineno}, column {error.colno}, before {found!r}"
            problem = f"not valid JSON ({error.msg.removesuffix(' at')} at {where})"
            raise BadRecord(f"line {error.lineno if text[start] == '[' else first}", problem) from None
        if not isinstance(value, list) or (value and is_message(value[0])):
            yield start, value
            continue
        position = start + 1
        for item in value:
            position = _skip(_COMMA, text, position)
            yield position, item
            position = decoder.raw_decode(text, position)[1]


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _wrapped(value: Any) -> list[Any] | None:
    """The records of a file such as {"prompts": [...]}."""
    if isinstance(value, dict) and not value.keys() & set(PROMPT_FIELDS):
        for name in ("prompts", "data", "records", "requests"):
            if isinstance(listed := value.get(name), list):
                return listed
    return None


def _looks_like_table(text: str) -> bool:
    """Its first line is single words between delimiters, and one of them names a prompt column."""
    first = text.lstrip().partition("\n")[0].rstrip()
    return " " not in first and _find_header([first]) is not None


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The index of the first line that names a prompt column, and its delimiter. Titles may come before."""
    for index, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            names = {cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)}
            if names & set(PROMPT_FIELDS):
                return index, delimiter
    return None


def _table_records(lines: list[str], header: int, delimiter: str) -> Records:
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines[header:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"line {header + 1}"
    try:
        names = [name.strip().lower() for name in next(rows)]
        if repeated := [name for name in PROMPT_FIELDS if names.count(name) > 1]:
            raise BadRecord(place, f"two columns are named `{repeated[0]}`; rename one")
        while True:
            place = f"line {header + rows.line_num + 1}"
            if (row := next(rows, None)) is None:
                return
            cells = [cell.strip() for cell in row]
            if any(cells) and [cell.lower() for cell in cells] != names:
                yield place, _row_record(names, cells, place)
    except csv.Error as error:
        raise BadRecord(place, f'bad quoting ({error}); quote the cell, and double each " in it') from None


def _row_record(names: list[str], cells: list[str], place: str) -> dict[str, Any]:
    named = max(index for index, name in enumerate(names, start=1) if name)
    if any(cells[named:]):
        raise BadRecord(place, f"more cells than the header's {named}; quote a cell that holds the delimiter")
    record: dict[str, Any] = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    for name in record.keys() & {*CONVERSATION_FIELDS, "turns"}:
        try:
            record[name] = json.loads(record[name] or "null")
        except (ValueError, RecursionError):
            raise BadRecord(place, f"the `{name}` cell must hold a JSON list") from None
    return record
