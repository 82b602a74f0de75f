"""Compares our n-gram drafter with vLLM's and with Arctic's suffix decoding, by replaying transcripts.

    python dev/benchmarks/drafts.py FILE... [--json]
    python dev/benchmarks/drafts.py --recorded FILE... [--json]

No model runs, so the speeds are simulated: a step costs 1, plus a price for each verified token. A drafter
starts each file with an empty memory. A peer gets its best setting for each file and price, and ours gets
only the price. Those figures repeat exactly.

--recorded replays runs of EAGLE-3 instead, and compares it with the drafts that are fused with it.
"""

import argparse
import json
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import geometric_mean

from draft_edits import edits
from draft_peers import replay_ngram, replay_suffix
from draft_recorded import compare_recorded

from draftlane.cli.table import table
from draftlane.errors import DraftlaneError
from draftlane.speculation.methods import NgramConfig
from draftlane.tuning.estimate.replay import PRICES, NgramReplay, replay
from draftlane.tuning.estimate.tokenizer import ChatTokenizer, Turn
from draftlane.tuning.prompts import PromptFile, read_transcripts


def compare(name: str, turns: list[Turn]) -> list[dict]:
    """One row for each price."""
    print(f"Replaying {name}: {len(turns)} answers", file=sys.stderr, flush=True)
    ours = replay(NgramReplay(NgramConfig.memory_bytes), PRICES, turns)
    peers = {"ngram": replay_ngram(turns), "suffix": replay_suffix(turns)}
    rows = []
    for price, counts in ours.items():
        row = {"file": name, "price": price, "ours": counts.speedup(price)}
        row["tokens_per_step"] = counts.tokens / counts.steps
        for peer, runs in peers.items():
            speedup, setting = max((run.speedup(price), setting) for setting, run in runs.items())
            row |= {peer: speedup, f"vs_{peer}": row["ours"] / speedup, f"{peer}_setting": setting}
        rows.append(row)
    return rows


def compare_edits(turns: list[Turn]) -> list[dict]:
    """The peers take no `prediction`, but the old file is in the prompt as well."""
    unaided = [replace(turn, prediction=[]) for turn in turns]
    counts = replay(NgramReplay(NgramConfig.memory_bytes), PRICES, unaided)
    return [
        row | {"ours_without_prediction": counts[row["price"]].speedup(row["price"])}
        for row in compare("edits", turns)
    ]


def summarize(rows: list[dict]) -> dict[str, float]:
    return {
        "vs_plain": geometric_mean(row["ours"] for row in rows),
        "vs_ngram": geometric_mean(row["vs_ngram"] for row in rows),
        "vs_suffix": geometric_mean(row["vs_suffix"] for row in rows),
        "worst_vs_suffix": min(row["vs_suffix"] for row in rows),
    }


def render(result: dict) -> str:
    columns = ("ours", "ngram", "suffix", "vs_ngram", "vs_suffix")
    rows = [
        (row["file"], f"{row['price']:.0%}", *(f"{row[name]:.2f}" for name in columns))
        for row in result["files"] + result["edits"]
    ]
    text = table([(name, f"{value:.3f}") for name, value in result.items() if isinstance(value, float)])
    return f"Simulated speed over plain decoding\n{table([('file', 'price', *columns), *rows])}\n\n{text}"


def show_recorded(rows: list[dict], as_json: bool) -> None:
    ratios = [row["vs_model"] for row in rows]
    figures = {"vs_model": geometric_mean(ratios), "worst_vs_model": min(ratios)}
    if as_json:
        print(json.dumps({"simulated": True, **figures, "files": rows}, indent=2))
        return
    cells = [[round(cell, 2) if isinstance(cell, float) else cell for cell in row.values()] for row in rows]
    print(f"Simulated speed over plain decoding\n{table([list(rows[0]), *cells])}\n")
    print(table([(name, f"{value:.3f}") for name, value in figures.items()]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="as for `draftlane estimate`")
    parser.add_argument("--recorded", nargs="+", type=Path, metavar="FILE", help="from SpecDecode-Bench")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--edits", type=int, default=60, metavar="N", help="from git; default: %(default)s")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if bool(args.files) == bool(args.recorded):
        parser.error("give either transcripts or --recorded")
    if args.recorded:
        show_recorded([compare_recorded(path) for path in args.recorded], args.json)
        return

    tokenizer = ChatTokenizer(args.model)

    def tokenize(conversations) -> list[Turn]:
        return [turn for conversation in conversations for turn in tokenizer.turns(conversation)]

    rows = [
        row for path in args.files for row in compare(path.stem, tokenize(read_transcripts(PromptFile(path))))
    ]
    edited = tokenize(islice(edits(), args.edits))
    result = {"simulated": True, **summarize(rows), "files": rows}
    result["edits"] = compare_edits(edited) if edited else []
    print(json.dumps(result, indent=2) if args.json else render(result))


if __name__ == "__main__":
    try:
        main()
    except DraftlaneError as error:
        sys.exit(str(error))
