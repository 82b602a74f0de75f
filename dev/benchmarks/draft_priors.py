"""Fits the n-gram drafter's initial weights, and prints the tables for `speculation/ngram/priors.py`.

    python dev/benchmarks/draft_priors.py FILE...

The drafter learns from the files in turns, and from edits that `drafts.py` does not measure, with its other
weights held at zero. Each file starts from an empty memory in each pass.
"""

import argparse
from itertools import islice
from pathlib import Path

import numpy as np
from draft_edits import edits

from draftlane.speculation.ngram import features
from draftlane.speculation.ngram.drafter import NgramDrafter
from draftlane.speculation.ngram.priors import PRIORS
from draftlane.tuning.estimate.tokenizer import ChatTokenizer, Turn
from draftlane.tuning.prompts import PromptFile, read_transcripts

TOKENS_PER_FILE = 50_000
PASSES = 2
FROZEN = 1e30


def training_edits():
    """Every other one has the old file in its `prediction` alone, and an answer without a code fence."""
    for number, edit in enumerate(islice(edits(), 60, None)):
        request, answer = edit.messages
        if number % 2:
            request["content"] = request["content"].partition("\n")[0]
            answer["content"] = answer["content"].removeprefix("```\n").removesuffix("```")
        yield edit


def first_turns(turns) -> list[Turn]:
    kept, tokens = [], 0
    for turn in turns:
        kept.append(turn)
        tokens += len(turn.answer)
        if tokens > TOKENS_PER_FILE:
            break
    return kept


def fit(files: list[list[Turn]]) -> np.ndarray:
    drafter = NgramDrafter(512 << 20, 1, secret=b"a fit repeats exactly")
    weights = drafter._mixer.weights
    weights["value"], weights["squares"] = 0, FROZEN
    for table in PRIORS:
        weights["squares"][table.start : table.stop] = 1
    places = [
        (index / len(turns), number, index)
        for number, turns in enumerate(files)
        for index in range(len(turns))
    ]
    snapshots = []
    for each_pass in range(PASSES):
        snapshots.clear()
        for _, number, index in sorted(places):
            turn, tenant = files[number][index], f"{each_pass} {number}"
            drafter.add(
                "r", turn.prompt, max_tokens=len(turn.answer), tenant=tenant, prediction=turn.prediction
            )
            while drafter.is_indexing("r"):
                drafter.observe(["r"], [[]])
            drafter.observe(["r"], [turn.answer])
            drafter.remove("r")
            snapshots.append(weights["value"][: max(table.stop for table in PRIORS)].copy())
    return np.mean(snapshots, axis=0, dtype=float)


def show(values: np.ndarray) -> None:
    for name, table in vars(features).items():
        if name.startswith("BY_"):
            rows = values[table.start : table.stop].reshape(-1, table.shape[-1]).round(1) + 0.0
            print(f"features.{name}: {rows.tolist()},")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    args = parser.parse_args()
    tokenizer = ChatTokenizer(args.model)
    files = [*(read_transcripts(PromptFile(path)) for path in args.files), training_edits()]
    show(fit([first_turns(turn for each in file for turn in tokenizer.turns(each)) for file in files]))


if __name__ == "__main__":
    main()
