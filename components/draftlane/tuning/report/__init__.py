"""Draws a sweep as one page that needs no network and runs no script."""

from collections.abc import Sequence
from html import escape
from importlib import resources
from pathlib import Path
from string import Template

import matplotlib

from draftlane import files
from draftlane.errors import UsageError
from draftlane.tuning.report import charts
from draftlane.tuning.sweep.advice import advise
from draftlane.tuning.sweep.row import Row, grouped
from draftlane.tuning.sweep.sheet import from_csv, is_sweep
from draftlane.tuning.sweep.table import cells
from draftlane.tuning.text import BadRecord


def write_report(sweep: Path, output: Path) -> list[Row]:
    """Returns the rows that it drew. It replaces an earlier page, and never a sweep."""
    try:
        rows = from_csv(sweep.read_bytes())
        would_lose_a_sweep = output.is_file() and is_sweep(output.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except BadRecord as error:
        raise UsageError(f"{sweep}, {error}.") from None
    if would_lose_a_sweep:
        raise UsageError(f"The page would replace the sweep {output}. Give -o another name.")
    files.replace(output, render(rows, sweep.name))
    return rows


def render(rows: Sequence[Row], source: str) -> str:
    targets = grouped(rows, lambda row: row.target)
    with matplotlib.rc_context(charts.STYLE):
        sections = [_section(number, own, rows) for number, own in enumerate(targets.values())]
    links = ""
    if len(targets) > 1:
        links = "".join(
            f'<a href="#target-{number}">{escape(name)}</a>' for number, name in enumerate(targets)
        )
    page = Template(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return page.substitute(source=escape(source), links=links, sections="\n".join(sections))


def _section(number: int, rows: list[Row], sweep: Sequence[Row]) -> str:
    advice = advise(rows)
    parts = [f'<section id="target-{number}"><h2>{escape(rows[0].target)}</h2>']
    command = f"<pre>{escape(advice.command)}</pre>" if advice.command else ""
    details = "".join(f"<li>{escape(detail)}</li>" for detail in advice.details())
    parts.append(f'<div class="advice"><h3>Recommendation</h3><p>{escape(advice.summary)}</p>')
    parts.append(f"{command}<ul>{details}</ul></div>")
    bands = " Bands are 95% intervals." if any(row.speedup_low for row in rows) else ""
    speed = f"Output tokens per second over the baseline's.{bands}"
    acceptance = "The percentage of steps that accepted each position."
    latency = "Each line follows rising load. Lower right is better."
    parts.append(_figure("Speed-up by method and depth", speed, charts.speedups(rows, sweep)))
    parts.append(_figure("Acceptance per position", acceptance, charts.heat_map(rows)))
    parts.append(_figure("Latency against throughput", latency, charts.latency(rows, sweep)))
    table = _table(rows, advice.choice)
    return "\n".join([*parts, f"<details><summary>All {len(rows)} rows</summary>{table}</details></section>"])


def _figure(title: str, caption: str, chart: str | None) -> str:
    if chart is None:
        caption = "The file has no figures for this."
    return f'<h3>{title}</h3><p class="caption">{caption}</p>{chart or ""}'


def _table(rows: list[Row], choice: str | None) -> str:
    """Each cell also has its column's name, which a narrow screen shows in place of the header."""
    header, *body = cells(rows)
    lines = ["<tr>" + "".join(f"<th>{name}</th>" for name in header)]
    for row, texts in zip(rows, body, strict=True):
        opening = '<tr class="chosen">' if row.label == choice else "<tr>"
        named = zip(header, texts, strict=True)
        lines.append(opening + "".join(f'<td data-name="{name}">{escape(text)}</td>' for name, text in named))
    return f"<table>{'</tr>'.join(lines)}</tr></table>"
