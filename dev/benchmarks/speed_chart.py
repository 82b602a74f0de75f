"""Draws the result of the speed benchmark.

python dev/benchmarks/speed.py --workloads DIR --json > speed.json
python dev/benchmarks/speed_chart.py speed.json docs/speed.svg
"""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

COLOURS = {
    "depth 2": "#d5dbe1",
    "depth 4": "#b4bec8",
    "depth 8": "#8f9dab",
    "depth 16": "#66788a",
    "table": "#3f7cac",
    "draftlane": "#e8590c",
}
LABELS = {"table": "table by batch size", "draftlane": "Draftlane, defaults"}


def draw_panel(axes: Any, cells: list[dict[str, Any]]) -> None:
    width = 0.86 / len(COLOURS)
    for index, (server, colour) in enumerate(COLOURS.items()):
        gains = [cell["tokens_per_second"][server] / cell["tokens_per_second"]["plain"] for cell in cells]
        places = [place + (index - (len(COLOURS) - 1) / 2) * width for place in range(len(cells))]
        bars = axes.bar(places, gains, width * 0.92, color=colour, label=LABELS.get(server, server))
        if server == "draftlane":
            axes.bar_label(bars, fmt="%.2f", padding=5, color=colour, fontweight="bold")
    axes.axhline(1, color="#212529", linewidth=0.8, linestyle="--", label="no speculation")
    axes.set_xticks(range(len(cells)), [cell["workload"] for cell in cells])
    concurrency = cells[0]["concurrency"]
    axes.set_title("One request at a time" if concurrency == 1 else f"{concurrency} at a time", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="x", length=0)
    axes.margins(y=0.08)


def draw(result: dict[str, Any]) -> Figure:
    concurrencies = sorted({cell["concurrency"] for cell in result["cells"]})
    figure = Figure(figsize=(9, 3.9), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(concurrencies), squeeze=False)[0]
    for axes, concurrency in zip(panels, concurrencies, strict=True):
        draw_panel(axes, [cell for cell in result["cells"] if cell["concurrency"] == concurrency])
    panels[0].set_ylabel("output tokens/s, over no speculation")
    setup = result["setup"]
    figure.suptitle(f"{setup['model'].split('/')[-1]} with n-gram, vLLM {setup['vllm']}, {setup['machine']}")
    keys = panels[0].get_legend_handles_labels()
    figure.legend(
        *keys, loc="outside lower center", ncols=7, frameon=False, columnspacing=1, handlelength=1.2
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("result", type=Path)
    parser.add_argument("chart", type=Path, help="its suffix picks the format")
    args = parser.parse_args()
    # A fixed salt and no date: the same result gives the same file.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "draftlane"})
    draw(json.loads(args.result.read_text())).savefig(args.chart, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
