"""The charts for the rows of one target. Each is HTML, or None where the rows lack its figures.

Colours are chosen for the whole `sweep`, so that each means the same for every target.
Each panel is an SVG as wide as a phone. Titles and legends are HTML, so that they wrap.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import cycle, product
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from draftlane.tuning.sweep.row import PLAIN, Row, grouped

_INK, _GRID = "#010101", "#020202"
_PAGE_COLOURS = {_INK: "var(--faint)", _GRID: "var(--line)"}
"""Stand-ins that are replaced in the SVG, so that it follows the page's theme."""

STYLE: Any = {
    "font.size": 10,
    "svg.fonttype": "none",
    "svg.hashsalt": "draftlane",
    "savefig.transparent": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": _GRID,
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
MAX_POSITIONS = 16
PANEL_INCHES = (3.6, 2.7)
_COLOURS = ("#e8590c", "#1c7ed6", "#2f9e44", "#be4bdb", "#1098ad", "#e64980", "#b08900", "#845ef7")
_MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆"}
"""Matplotlib's, and the character for each in a legend."""


@dataclass(frozen=True)
class _Pen:
    colour: str
    marker: str


def speedups(rows: Sequence[Row], sweep: Sequence[Row]) -> str | None:
    rows = [row for row in rows if row.method != PLAIN and row.speedup]
    if not rows:
        return None
    depths = _depths(rows)
    pens = _drafter_pens(rows, sweep)
    highest = max(row.speedup or 1 for row in rows)
    # A wide interval from few trials must not flatten the rest.
    top = min(max(highest, *(row.speedup_high or 1 for row in rows)), 1.6 * highest + 0.5)
    bottom = min(1, *(min(row.speedup or 1, row.speedup_low or 1) for row in rows))
    panels = []
    for title, cell in grouped(rows, lambda row: row.cell).items():
        axes = _axes()
        axes.axhline(1, color=_INK, linewidth=0.8, linestyle="--")
        for name, series in grouped(cell, lambda row: row.drafting).items():
            _draw_speedups(axes, series, depths, pens[name])
        axes.set_xticks(range(len(depths)), map(str, depths))
        axes.set(xlabel="depth", xlim=(-0.5, len(depths) - 0.5), ylim=(bottom - 0.1, top + 0.1))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g\N{MULTIPLICATION SIGN}"))
        axes.grid(axis="y")
        panels.append(_panel(title, axes))
    return _chart(panels, pens, rows[0].baseline)


def _draw_speedups(axes: Any, series: list[Row], depths: list[int | str], pen: _Pen) -> None:
    fixed = sorted((depths.index(row.n), row.speedup) for row in series if row.n != "auto")
    axes.plot(*zip(*fixed, strict=True), color=pen.colour)
    for row in series:
        place = depths.index(row.n)
        axes.plot(place, row.speedup, pen.marker, ms=5, color=pen.colour)
        if row.speedup_low is not None and row.speedup_high is not None:
            axes.vlines(place, row.speedup_low, row.speedup_high, pen.colour, lw=5, alpha=0.25)


def latency(rows: Sequence[Row], sweep: Sequence[Row]) -> str | None:
    """A panel for each drafter and set of prompts, with a line for each depth."""
    rows = sorted((row for row in rows if row.tpot_ms), key=lambda row: row.concurrency or 0)
    drafted = [row for row in rows if row.method != PLAIN]
    if not drafted:
        return None
    by_depth = dict(zip(_depths([row for row in sweep if row.method != PLAIN]), _pens(), strict=False))
    pens = {f"depth {depth}": by_depth[depth] for depth in _depths(drafted)}
    right, top = max(row.output_tok_s for row in rows), max(row.tpot_ms or 0 for row in rows)
    panels = []
    for (drafter, dataset), cell in grouped(drafted, lambda row: (row.drafting, row.dataset)).items():
        axes = _axes()
        plain = [row for row in rows if (row.method, row.dataset) == (PLAIN, dataset)]
        axes.plot(*_latencies(plain), ".--", color=_INK)
        for row in plain:
            place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            axes.annotate(row.concurrency or "", (row.output_tok_s, row.tpot_ms), **place)
        for name, series in grouped(cell, lambda row: f"depth {row.n}").items():
            axes.plot(*_latencies(series), marker=pens[name].marker, ms=5, color=pens[name].colour)
        axes.set(xlabel="output tokens/s, all requests", ylabel="ms per token, each request")
        axes.set(xlim=(0, 1.05 * right), ylim=(0, 1.15 * top))
        axes.grid()
        panels.append(_panel(f"{drafter}, {dataset}" if dataset else drafter, axes))
    return _chart(panels, pens, f"{drafted[0].baseline}, with the requests at once")


def heat_map(rows: Sequence[Row]) -> str | None:
    """At the lowest concurrency: acceptance hardly depends on load, but the depth that `auto` picks does."""
    rows = [row for row in rows if row.per_position]
    if not rows:
        return None
    lowest = min(row.concurrency or 0 for row in rows)
    cells = grouped((row for row in rows if (row.concurrency or 0) == lowest), lambda row: row.cell)
    tables = "".join(
        f"<figure><figcaption>{escape(title)}</figcaption>{_shaded_table(cell)}</figure>"
        for title, cell in cells.items()
    )
    return f'<div class="heat">{tables}</div>'


def _shaded_table(rows: list[Row]) -> str:
    width = min(max(len(row.per_position) for row in rows), MAX_POSITIONS)
    lines = ["<th>position</th>" + "".join(f"<th>{position + 1}</th>" for position in range(width))]
    for row in rows:
        shares = "".join(
            f'<td style="--share: {share:.0%}">{100 * share:.0f}</td>' for share in row.per_position[:width]
        )
        lines.append(f"<th>{escape(row.label)}</th>{shares}")
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"


def _latencies(rows: list[Row]) -> tuple[list[float], list[float | None]]:
    return [row.output_tok_s for row in rows], [row.tpot_ms for row in rows]


def _depths(rows: Sequence[Row]) -> list[int | str]:
    return sorted({row.n for row in rows}, key=lambda depth: (depth == "auto", depth))


def _drafter_pens(rows: Sequence[Row], sweep: Sequence[Row]) -> dict[str, _Pen]:
    """A method's first drafter has the method's pen, and any other has a pen that no method has."""
    spare = _pens()
    methods = dict.fromkeys(row.method for row in sweep if row.method != PLAIN)
    by_method = {method: next(spare) for method in methods}
    return {
        name: by_method.pop(first.method) if first.method in by_method else next(spare)
        for name, (first, *_) in grouped(rows, lambda row: row.drafting).items()
    }


def _pens() -> Iterator[_Pen]:
    return cycle(_Pen(colour, marker) for marker, colour in product(_MARKERS, _COLOURS))


def _axes() -> Any:
    return Figure(figsize=PANEL_INCHES, layout="constrained").subplots()


def _panel(title: str, axes: Any) -> str:
    text = io.StringIO()
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    for stand_in, colour in _PAGE_COLOURS.items():
        svg = svg.replace(stand_in, colour)
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"


def _chart(panels: list[str], pens: dict[str, _Pen], baseline: str) -> str:
    entries = [
        f'<li><i style="color: {pen.colour}">{_MARKERS[pen.marker]}</i> {escape(name)}</li>'
        for name, pen in pens.items()
    ]
    entries.append(f"<li><i>- -</i> {escape(baseline)}</li>")
    return f'<ul class="legend">{"".join(entries)}</ul><div class="panels">{"".join(panels)}</div>'
