"""Sweep files as CSV: written safe for a spreadsheet, and read as one saves them. Pure."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError

from draftlane.tuning.sweep.row import FORMAT_VERSION, PLAIN, Row
from draftlane.tuning.text import BadRecord, csv_rows, decode

_NEEDED = ("target", "method", "n", "output_tok_s", "baseline_tok_s")
_TEXT = {name for name, field in Row.model_fields.items() if field.annotation is str}
_NUMBERS = [name for name in Row.model_fields if name not in {*_TEXT, "per_position"}]
_SMALL = ("mean_accepted_length", "acceptance_rate", "agreement", "speedup_low", "speedup_high")
"""These never reach a thousand, so a mark in them is the decimal one."""
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_GROUPED = r"[1-9]\d{{0,2}}([{marks}\s'\u2019]\d{{3}})+(\{decimal}\d*)?"


def to_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [Row.model_fields, *(map(_cell, row.model_dump().values()) for row in rows)]
    )
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        return ";".join(f"{share:.4g}" for share in value)
    if isinstance(value, float):
        return f"{value:.4f}"
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def from_csv(data: bytes) -> list[Row]:
    """Raises `BadRecord`. Columns of other names are the user's own, and are passed over."""
    records = list(_records(decode(data)))
    if not records:
        raise BadRecord("line 2", "there are no rows under the header")
    _unify_methods([record for _, record in records])
    decimal = _decimal_mark([record for _, record in records])
    return [_row(place, record, decimal) for place, record in records]


def is_sweep(data: bytes) -> bool:
    """It has a sweep's header, whatever the state of its rows."""
    try:
        _header(decode(data).splitlines())
    except BadRecord:
        return False
    return True


def _unify_methods(records: list[dict[str, str]]) -> None:
    """Each keeps its first spelling. Otherwise a retyped cell would split an arm, or make `None` a method."""
    spellings = {PLAIN: PLAIN}
    for record in records:
        if "method" in record:
            key = " ".join(record["method"].lower().split())
            record["method"] = spellings.setdefault(key, record["method"])


def _decimal_mark(records: list[dict[str, str]]) -> str | None:
    """The first that cannot be a mark between groups of digits. None if the file does not tell."""
    for record in records:
        for name in _NUMBERS:
            cell = record.get(name, "")
            last_mark = re.search(r"([.,])\d+\D*$", cell)
            if last_mark is None:
                continue
            may_be_grouped = re.fullmatch(rf"[1-9]\d{{0,2}}(\{last_mark[1]}\d{{3}})+", cell)
            if name in _SMALL or not may_be_grouped:
                return last_mark[1]
    return None


def _records(text: str) -> Iterator[tuple[str, dict[str, str]]]:
    lines = io.StringIO(text).readlines()
    start, delimiter, names = _header(lines)
    for place, row, _ in csv_rows(lines, start + 1, delimiter):
        cells = [cell.strip() for cell in row]
        if any(_holds_rows(cell, delimiter, names) for cell in cells):
            raise BadRecord(place, "a quote is not closed, so one cell runs over the next rows; close it")
        if any(cells[len(names) :]):
            if (delimiter, names[-1]) != (";", "per_position"):
                raise BadRecord(place, f"more cells than the header's {len(names)}; check its quotes")
            cells[len(names) - 1 :] = [";".join(cells[len(names) - 1 :])]
        if any(cells) and list(map(_name, cells[: len(names)])) != names:
            yield place, {name: cell for name, cell in zip(names, cells, strict=False) if cell}


def _holds_rows(cell: str, delimiter: str, names: list[str]) -> bool:
    """Two stray quotes are valid CSV. They then enclose a line break and the delimiters of a whole row."""
    return "\n" in cell and cell.count(delimiter) >= len(names) - 1


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """Titles may come before it."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = list(map(_name, line.split(delimiter)))
            if len(set(names) & set(_NEEDED)) < 3:
                continue
            if missing := [name for name in _NEEDED if name not in names]:
                raise BadRecord(f"line {index + 1}", f"the header has no `{missing[0]}`; add that column")
            if twice := [name for name in Row.model_fields if names.count(name) > 1]:
                raise BadRecord(f"line {index + 1}", f"two columns are named `{twice[0]}`; rename one")
            return index, delimiter, names
    raise BadRecord("line 1", f"no header names {', '.join(_NEEDED)}; give a file from `draftlane tune`")


def _name(cell: str) -> str:
    return re.sub(r"[\s/-]+", "_", cell.strip().strip('"').strip().lower())


def _row(place: str, record: dict[str, str], decimal: str | None) -> Row:
    for name in ("output_tok_s", "baseline_tok_s"):
        cell = record.get(name, "")
        if decimal is None and re.fullmatch(r"\d+[.,]\d{3}", cell):
            raise BadRecord(
                place, f"`{name}` is {cell!r}, which can be read two ways; add a 0, or drop the mark"
            )
    decimal = decimal or "."
    values = {name: _value(name, cell, decimal) for name, cell in record.items() if name in Row.model_fields}
    version = values.get("version")
    if isinstance(version, float) and version > FORMAT_VERSION:
        problem = (
            f"the format is {version:g}, and this release reads up to {FORMAT_VERSION}; upgrade Draftlane"
        )
        raise BadRecord(place, problem)
    try:
        return Row.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        found = f"{record[name][:40]!r} ({first['msg']})" if name in record else "empty"
        raise BadRecord(place, f"`{name}` is {found}; correct it, or delete the row") from None


def _value(name: str, cell: str, decimal: str) -> Any:
    if name in _TEXT:
        return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
    if name == "per_position":  # A spreadsheet takes one value for a number, and several for text.
        return [_number(part.replace(",", "."), ".") for part in cell.split(";") if part.strip()]
    return _number(cell, decimal)


def _number(cell: str, decimal: str) -> float | str:
    """What is no number stays text, for the row to refuse."""
    digits = cell.strip().lstrip("'").removesuffix("%").strip()
    if re.fullmatch(_GROUPED.format(marks="," if decimal == "." else ".", decimal=decimal), digits):
        digits = re.sub(rf"[^\d{decimal}]", "", digits)
    try:
        return float(digits.replace(decimal, ".")) / (100 if cell.rstrip().endswith("%") else 1)
    except ValueError:
        return digits.lower()
