"""Drives the governor with published sweeps, and reports its share of the best fixed depth's throughput.

    python dev/benchmarks/replay.py SWEEPS.csv [--json]

This is a simulation: the policy is the one that serves, and the engine is a table. A sweep is the rows that
share `target`, `method` and `dataset`. The governor may use only the depths that were measured, starts with
no recipe, and pays for every step that it explores.
"""

import argparse
import csv
import json
import statistics
import sys
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from draftlane.speculation.depth import DepthPolicy
from draftlane.speculation.governor.bandit import DepthBandit
from draftlane.speculation.governor.load import Load

STEPS = 5000
LOAD = Load(batch_size=32, context_tokens=512)
NOISE = 0.1


@dataclass(frozen=True)
class Row:
    per_position: tuple[float, ...]
    """The share of steps in which each position was accepted."""
    step_seconds: float

    @property
    def tokens_per_second(self) -> float:
        """What this depth, held fixed, gets from the simulated engine."""
        return LOAD.batch_size * (1 + sum(self.per_position)) / self.step_seconds


@dataclass(frozen=True)
class Result:
    sweep: str
    share: float
    best_depth: int
    usual_depth: int
    switches: int
    """How often the settled depth changed. Probes are not counted."""
    probing: float
    """The share of steps that ran at another depth than the settled one."""


def read_sweeps(path: Path) -> dict[str, dict[int, Row]]:
    sweeps: dict[str, dict[int, Row]] = defaultdict(dict)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            depth = int(row["n"])
            per_position = tuple(float(share) for share in row["per_position"].split(";") if share)
            if len(per_position) != depth:
                raise ValueError(f"a row of depth {depth} has {len(per_position)} positions")
            seconds = LOAD.batch_size * float(row["mean_accepted_length"]) / float(row["output_tok_s"])
            sweeps[f"{row['target']}, {row['method']}, {row['dataset']}"][depth] = Row(per_position, seconds)
    if not sweeps:
        raise ValueError("it has no rows")
    return sweeps


def replay(name: str, rows: dict[int, Row], random: np.random.Generator) -> Result:
    governor = DepthBandit(tuple(rows))
    tokens, elapsed = 0, 0.0
    settled, probes = [], 0
    for _ in range(STEPS):
        depth = governor.choose(LOAD, DepthPolicy())
        draws = random.random((LOAD.batch_size, 1))
        accepted = (draws < np.array(rows[depth].per_position)).sum(axis=1).tolist()
        seconds = rows[depth].step_seconds * max(0.1, random.normal(1, NOISE))
        governor.observe(LOAD, depth, seconds, [depth] * LOAD.batch_size, accepted)
        tokens += LOAD.batch_size + sum(accepted)
        elapsed += seconds
        settled.append(governor.settled_depth(LOAD))
        probes += depth != settled[-1]

    best = max(rows, key=lambda depth: rows[depth].tokens_per_second)
    return Result(
        sweep=name,
        share=tokens / elapsed / rows[best].tokens_per_second,
        best_depth=best,
        usual_depth=Counter(settled).most_common(1)[0][0],
        switches=int(np.count_nonzero(np.diff(settled))),
        probing=probes / STEPS,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweeps", type=Path, metavar="SWEEPS.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    try:
        sweeps = read_sweeps(args.sweeps)
    except KeyError as column:
        parser.error(f"{args.sweeps} has no column {column}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {args.sweeps}: {error}")

    random = np.random.default_rng(args.seed)
    results = [replay(name, rows, random) for name, rows in sweeps.items()]
    shares = [result.share for result in results]
    summary = {"mean": statistics.fmean(shares), "worst": min(shares)}
    if args.json:
        json.dump(
            {**summary, "simulated": True, "sweeps": [asdict(r) for r in results]}, sys.stdout, indent=2
        )
        print()
        return
    print("share  best  usual  switches  probing  sweep (simulated)")
    for r in results:
        depths = f"{r.best_depth:4}  {r.usual_depth:5}  {r.switches:8}"
        print(f"{r.share:5.3f}  {depths}  {r.probing:7.1%}  {r.sweep}")
    print(f"mean {summary['mean']:.3f}, worst {summary['worst']:.3f} of the best depth's throughput")


if __name__ == "__main__":
    main()
