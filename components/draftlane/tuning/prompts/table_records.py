"""The records of a CSV file, whatever its delimiter. Pure."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from draftlane.tuning.prompts.records import CONVERSATION_FIELDS, PROMPT_FIELDS
from draftlane.tuning.text import BadRecord

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_MAX_TITLE_LINES = 20


@dataclass(frozen=True)
class Header:
    index: int
    """Of its line. Titles may come before."""
    delimiter: str


def find_header(lines: Sequence[str], field: str | None) -> Header | None:
    """The first line that names the prompt's column."""
    wanted = {field.strip().lower()} if field else set(PROMPT_FIELDS)
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in (_NO_DELIMITER, *_DELIMITERS):
            if wanted.intersection(_filled_cells(line, delimiter)):
                return Header(index, delimiter)
    return None


def title_lines(lines: Sequence[str], header: Header) -> list[int]:
    """The numbers of the lines above the header that hold text.

    A title is narrower than its table. Under a line of the full width, a cell that says `question` is data.
    """
    width = len(_filled_cells(lines[header.index], header.delimiter))
    numbers = []
    for number, line in enumerate(lines[: header.index], start=1):
        filled = len(_filled_cells(line, header.delimiter))
        if filled >= width > 1:
            raise BadRecord(
                f"line {number}",
                f"this looks like the header, but only line {header.index + 1} names a prompt column; "
                "name the column with --prompt-field, or delete the lines above the header",
            )
        if filled:
            numbers.append(number)
    return numbers


def table_records(lines: Sequence[str], header: Header, field: str | None) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    rows = csv.reader(lines[header.index :], delimiter=header.delimiter, skipinitialspace=True, strict=True)
    place = f"line {header.index + 1}"
    try:
        names = [name.strip().lower() for name in next(rows)]
        for name in [field.strip().lower()] if field else PROMPT_FIELDS:
            if names.count(name) > 1:
                raise BadRecord(place, f"two columns are named `{name}`; rename one")
        place = f"line {header.index + rows.line_num + 1}"
        for row in rows:
            cells = [cell.strip() for cell in row]
            is_repeated_header = [cell.lower() for cell in cells] == names
            if any(cells) and not is_repeated_header:
                yield place, _row_record(names, cells, place)
            place = f"line {header.index + rows.line_num + 1}"
    except csv.Error as error:
        raise BadRecord(place, f'bad quoting ({error}); quote the cell, and double each " in it') from None


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = (cell.strip().strip('"').strip().lower() for cell in line.split(delimiter))
    return [cell for cell in cells if cell]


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
