"""Aligned columns of text."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [["-" if cell is None else str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
