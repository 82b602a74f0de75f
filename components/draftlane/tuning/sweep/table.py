"""A sweep's rows as cells of text, for the terminal and the report. Pure."""

from collections.abc import Callable, Sequence

from draftlane.tuning.sweep.row import PLAIN, Row


def _interval(row: Row) -> str | None:
    if row.method == PLAIN or row.speedup_low is None or row.speedup_high is None:
        return None
    return f"{row.speedup_low:.2f} to {row.speedup_high:.2f}"


_COLUMNS: list[tuple[str, str, Callable[[Row], object]]] = [
    ("prompts", "", lambda row: row.dataset or None),
    ("at once", "", lambda row: row.concurrency),
    ("setting", "", lambda row: row.label),
    ("tokens/s", ",.1f", lambda row: row.output_tok_s),
    ("speed-up", ".2f", lambda row: row.speedup),
    ("95% interval", "", _interval),
    ("first token ms", ",.0f", lambda row: row.ttft_ms),
    ("ms/token", ".1f", lambda row: row.tpot_ms),
    ("ms/chunk", ".1f", lambda row: row.chunk_ms),
    ("tokens/step", ".2f", lambda row: row.mean_accepted_length),
    ("accepted", ".0%", lambda row: row.acceptance_rate),
    ("same text", ".0%", lambda row: None if row.method == PLAIN else row.agreement),
]


def cells(rows: Sequence[Row]) -> list[list[str]]:
    """With a header. A column that no row has is left out, and so is one set of prompts for all."""
    columns = [column for column in _COLUMNS if any(column[2](row) is not None for row in rows)]
    if len({row.dataset for row in rows}) == 1:
        columns = [column for column in columns if column is not _COLUMNS[0]]
    body = [
        ["-" if read(row) is None else format(read(row), form) for _, form, read in columns] for row in rows
    ]
    return [[name for name, _, _ in columns], *body]
