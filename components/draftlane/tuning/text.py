"""What the readers of prompt files and sweep files share. Pure."""

import csv
import re
from collections.abc import Iterator, Sequence

import webencodings


class BadRecord(Exception):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place}: {problem}")


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with a byte order mark. The text has no mark, and every line ending is LF."""
    fix = "save it as UTF-8, and unpack or convert an archive, a workbook or Parquet first"
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadRecord(f"line {line}", f"the file is not UTF-8 text; {fix}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise BadRecord(f"line {line}", f"the file has a NUL byte, so it is not UTF-8 text; {fix}")
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def csv_rows(lines: Sequence[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str], str]]:
    """From the line of index `start` on: each row's place, its cells, and its text."""
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    index = start
    try:
        for row in rows:
            yield f"line {index + 1}", row, "".join(lines[index : start + rows.line_num])
            index = start + rows.line_num
    except csv.Error as error:
        fix = 'quote the whole cell, and double each " in it'
        raise BadRecord(f"line {index + 1}", f"bad quoting ({error}); {fix}") from None
