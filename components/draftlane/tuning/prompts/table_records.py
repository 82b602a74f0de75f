"""The records of a CSV file, whatever its delimiter. Pure."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from draftlane.tuning.notes import Notes
from draftlane.tuning.prompts.records import PROMPT_FIELDS
from draftlane.tuning.text import BadRecord, csv_rows

_DELIMITERS = "\x1f,;\t|"
"""The first occurs in no text, and stands for a table of one column."""
_MAX_TITLE_LINES = 20


def looks_like_table(text: str) -> bool:
    """Its first line is single words between delimiters, and one of them names a prompt column."""
    first = text.lstrip().partition("\n")[0].rstrip()
    return " " not in first and _find_header([first], PROMPT_FIELDS) is not None


def table_records(lines: Sequence[str], field: str | None, notes: Notes) -> Iterator[tuple[str, Any]]:
    """Each after its place. A `ValueError` stands for a row that does not fit the header."""
    wanted = [field.strip().lower()] if field else PROMPT_FIELDS
    header = _find_header(lines, wanted)
    if header is None:
        fix = "name the column with --prompt-field, or drop that and name a plain list .txt"
        raise BadRecord("line 1", f"no header names a `{field or 'prompt'}` column; {fix}")
    start, delimiter = header
    _note_titles(lines[:start], len(_filled_cells(lines[start], delimiter)), delimiter, notes)
    rows = csv_rows(lines, start, delimiter)
    place, cells, _ = next(rows)
    names = [cell.strip().lower() for cell in cells]
    for name in wanted:
        if names.count(name) > 1:
            raise BadRecord(place, f"two columns are named `{name}`; rename one")
    width = max((index for index, name in enumerate(names, start=1) if name), default=0)
    for place, row, source in rows:
        cells = [_as_meant(cell, source, delimiter) for cell in row]
        if any(cells[width:]):
            yield place, ValueError(f"more cells than the header's {width}; quote one that holds a delimiter")
        elif any(cells) and [cell.lower() for cell in cells] != names:
            yield place, dict(zip_longest(names, cells, fillvalue=""))


def _find_header(lines: Sequence[str], wanted: Sequence[str]) -> tuple[int, str] | None:
    """The index and the delimiter of the first line that names the prompt's column."""
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            if set(wanted).intersection(_filled_cells(line, delimiter)):
                return index, delimiter
    return None


def _note_titles(lines: Sequence[str], width: int, delimiter: str, notes: Notes) -> None:
    """A title is narrower than its table. Below a line of full width, a cell that says `question` is data."""
    for number, line in enumerate(lines, start=1):
        filled = len(_filled_cells(line, delimiter))
        if filled >= width > 1:
            problem = f"this looks like the header, but only line {len(lines) + 1} names a prompt column"
            raise BadRecord(f"line {number}", f"{problem}; give --prompt-field, or delete the lines above it")
        if filled:
            notes.add("Left out the text above the header", f"line {number}")


def _as_meant(cell: str, row: str, delimiter: str) -> str:
    """Space is kept inside quotes, and as an indentation, which a spreadsheet saves without them."""
    if '"' + cell.replace('"', '""') + '"' in row:
        return cell
    indented = (each for each in row.split(delimiter) if each.startswith(("  ", "\t")) and each.strip())
    return next((each.rstrip() for each in indented if each.strip() == cell.strip()), cell.strip())


def _filled_cells(line: str, delimiter: str) -> list[str]:
    cells = (cell.strip().strip('"').strip().lower() for cell in line.split(delimiter))
    return [cell for cell in cells if cell]
