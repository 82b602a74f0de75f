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
from speed_summary import SAMPLED

COLOURS = {
    "depth 1": "#e3e8ed",
    "depth 2": "#c5cdd5",
    "depth 4": "#a9b4c0",
    "depth 8": "#8f9dab",
    "table": "#3f7cac",
    "suffix": "#2f9e44",
    "draftlane": "#e8590c",
}
LABELS = {"table": "table by batch size", "draftlane": "Draftlane, defaults"}


def draw_panel(axes: Any, cells: list[dict[str, Any]]) -> None:
    servers = [name for name in COLOURS if name in cells[0]["tokens_per_second"]]
    width = 0.86 / len(servers)
    for index, server in enumerate(servers):
        colour = COLOURS[server]
        gains = [cell["tokens_per_second"][server] / cell["tokens_per_second"]["plain"] for cell in cells]
        places = [place + (index - (len(servers) - 1) / 2) * width for place in range(len(cells))]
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
    greedy = [cell for cell in result["cells"] if cell["workload"] != SAMPLED]
    concurrencies = sorted({cell["concurrency"] for cell in greedy})
    figure = Figure(figsize=(9, 3.9), layout="constrained", facecolor="white")
    panels = figure.subplots(1, len(concurrencies), squeeze=False)[0]
    for axes, concurrency in zip(panels, concurrencies, strict=True):
        draw_panel(axes, [cell for cell in greedy if cell["concurrency"] == concurrency])
    panels[0].set_ylabel("output tokens/s, over no speculation")
    setup = result["setup"]
    method = setup["speculate"].partition(":")[0]
    figure.suptitle(
        f"{setup['model'].split('/')[-1]} with {method}, vLLM {setup['vllm']}, {setup['machine']}"
    )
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
    result = json.loads(args.result.read_text())
    if result["vs_plain"] is None:
        parser.error("the chart is drawn over the peer `plain`, which this result lacks")
    draw(result).savefig(args.chart, dpi=130, metadata={"Date": None})


if __name__ == "__main__":
    main()
