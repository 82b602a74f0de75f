"""The three charts for the rows of one target. Each is SVG, or None where the rows lack its figures."""

import io
import math
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from draftlane.tuning.sweep.row import PLAIN, Row, grouped

STYLE: Any = {
    "font.size": 9.5,
    "text.parse_math": False,  # A name may hold a dollar sign.
    "svg.fonttype": "none",
    "svg.hashsalt": "draftlane",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#adb5bd",
    "axes.titlesize": 10,
    "grid.color": "#e9ecef",
    "legend.frameon": False,
}
WIDTH = 10.5
PANELS_ACROSS = 4
MAX_POSITIONS = 16
_COLOURS = ("#e8590c", "#1c7ed6", "#2f9e44", "#9c36b5", "#0c8599", "#c2255c", "#f59f00", "#5f3dc4")
_GREY = "#495057"


def speedups(rows: Sequence[Row]) -> str | None:
    rows = [row for row in rows if row.method != PLAIN and row.speedup]
    if not rows:
        return None
    depths = sorted({row.n for row in rows}, key=lambda depth: (depth == "auto", depth))
    colours = _colours(row.drafting for row in rows)
    figure, panels = _panels(grouped(rows, _cell), 3.0, sharey=True)
    for axes, cell in panels:
        axes.axhline(1, color=_GREY, linewidth=0.8, linestyle="--", label=rows[0].baseline)
        for name, series in grouped(cell, lambda row: row.drafting).items():
            fixed = sorted((row for row in series if row.n != "auto"), key=lambda row: row.n)
            style = {"color": colours[name], "label": name}
            axes.plot(
                [depths.index(row.n) for row in fixed], [row.speedup for row in fixed], "o-", ms=4, **style
            )
            for row in series:
                place = depths.index(row.n)
                if row.n == "auto":
                    axes.plot(place, row.speedup, "D", ms=7, color=colours[name])
                if row.speedup_low is not None and row.speedup_high is not None:
                    axes.vlines(place, row.speedup_low, row.speedup_high, colours[name], lw=5, alpha=0.22)
        axes.set_xticks(range(len(depths)), map(str, depths))
        axes.set(xlabel="depth", xlim=(-0.5, len(depths) - 0.5))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g\N{MULTIPLICATION SIGN}"))
        axes.grid(axis="y")
    # A wide interval from few trials must not flatten the rest.
    panels[0][0].set_ylim(
        top=min(panels[0][0].get_ylim()[1], 1.6 * max(row.speedup or 1 for row in rows) + 0.5)
    )
    return _svg(figure, legend=True)


def acceptance(rows: Sequence[Row]) -> str | None:
    """At the lowest concurrency: acceptance hardly depends on load, but the depth that `auto` picks does."""
    rows = [row for row in rows if row.per_position]
    if not rows:
        return None
    lowest = min(row.concurrency or 0 for row in rows)
    cells = grouped((row for row in rows if (row.concurrency or 0) == lowest), _cell)
    figure, panels = _panels(cells, 0.9 + 0.27 * max(map(len, cells.values())), across=2)
    for axes, cell in panels:
        width = min(max(len(row.per_position) for row in cell), MAX_POSITIONS)
        shares = [[*row.per_position, *[float("nan")] * width][:width] for row in cell]
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1, edgecolors="white", linewidth=1)
        for line, row in enumerate(cell):
            for position, share in enumerate(row.per_position[:width]):
                ink = "white" if share > 0.55 else "#212529"
                axes.text(
                    position + 0.5,
                    line + 0.5,
                    f"{100 * share:.0f}",
                    ha="center",
                    va="center",
                    size=8,
                    color=ink,
                )
        axes.set_xticks([position + 0.5 for position in range(width)], map(str, range(1, width + 1)))
        axes.set_yticks([line + 0.5 for line in range(len(cell))], [_short(row.label) for row in cell])
        axes.set(xlabel="position in the draft", ylim=(len(cell), 0), frame_on=False)
        axes.tick_params(length=0)
    return _svg(figure)


def latency(rows: Sequence[Row]) -> str | None:
    rows = sorted((row for row in rows if row.tpot_ms), key=lambda row: row.concurrency or 0)
    if not rows:
        return None
    colours = _colours(row.label for row in rows if row.method != PLAIN)
    figure, panels = _panels(grouped(rows, lambda row: row.dataset), 4.0)
    for axes, cell in panels:
        for name, series in grouped(cell, lambda row: row.label).items():
            points = [(row.output_tok_s, row.tpot_ms) for row in series]
            form = _line_format(series[0])
            axes.plot(*zip(*points, strict=True), form, ms=5, color=colours.get(name, _GREY), label=name)
            for row, point in zip(series, points, strict=True):
                if row.method == PLAIN:
                    place = {"xytext": (-4, 7), "textcoords": "offset points", "ha": "right", "color": _GREY}
                    axes.annotate(f"{row.concurrency} at once", point, **place)
        axes.set(xlabel="output tokens/s, all requests", ylabel="ms per token, each request")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.grid()
    return _svg(figure, legend=True)


def _line_format(row: Row) -> str:
    if row.method == PLAIN:
        return "o--"
    return "D-" if row.n == "auto" else "o-"


def _cell(row: Row) -> str:
    parts = [row.dataset] if row.dataset else []
    if row.concurrency:
        parts.append(f"{row.concurrency} at once")
    return ", ".join(parts)


def _short(name: str) -> str:
    return name if len(name) <= 44 else f"{name[:16]}...{name[-25:]}"


def _colours(names: Iterable[str]) -> dict[str, str]:
    return {name: _COLOURS[index % len(_COLOURS)] for index, name in enumerate(dict.fromkeys(names))}


def _panels(
    cells: dict[str, list[Row]], height: float, across: int = PANELS_ACROSS, sharey: bool = False
) -> tuple[Figure, list[tuple[Any, list[Row]]]]:
    across = min(across, len(cells))
    down = math.ceil(len(cells) / across)
    figure = Figure(figsize=(WIDTH, height * down + 0.3), layout="constrained")
    grid = list(figure.subplots(down, across, squeeze=False, sharey=sharey).flat)
    for spare in grid[len(cells) :]:
        spare.remove()
    for axes, title in zip(grid, cells, strict=False):
        axes.set_title(_short(title), loc="left")
    return figure, list(zip(grid, cells.values(), strict=False))


def _svg(figure: Figure, legend: bool = False) -> str:
    if legend:
        lines = {_short(str(line.get_label())): line for axes in figure.axes for line in axes.lines}
        named = {name: line for name, line in lines.items() if not name.startswith("_child")}
        figure.legend(named.values(), named.keys(), loc="outside lower center", ncols=min(len(named), 5))
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2]


def style() -> Any:
    return matplotlib.rc_context(STYLE)
