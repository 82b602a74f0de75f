"""The model card: how a drafter was made, and what it measured. Pure."""

import json
import shlex
from collections.abc import Sequence
from pathlib import PurePath

from draftlane.planning.hardware import Hardware
from draftlane.training.plan import DrafterShape
from draftlane.training.record import Record
from draftlane.tuning.progress import duration
from draftlane.tuning.sweep.row import Row
from draftlane.tuning.sweep.table import cells


def acceptance(rows: Sequence[Row]) -> str:
    """From the pinned depth, where every step tries every position."""
    row = next(row for row in rows if row.n not in (0, "auto"))
    shares = (*row.per_position, *[0.0] * (int(row.n) - len(row.per_position)))
    return "Accepted, by position: " + ", ".join(f"{share:.0%}" for share in shares) + "."


def serve_line(rows: Sequence[Row]) -> str:
    return next(row.command for row in rows if row.n == "auto")


def canary_line(rows: Sequence[Row]) -> str:
    _, _, *engine = shlex.split(serve_line(rows))
    return shlex.join(["draftlane", "worker", *engine, "--lane", "canary", "--weight", "5%"])


def gain_over_init(rows: Sequence[Row]) -> float | None:
    """As both are served. None if the drafter was trained from nothing."""
    new, *old = (row for row in rows if row.n == "auto")
    return new.output_tok_s / old[0].output_tok_s if old else None


def comparison(rows: Sequence[Row]) -> str:
    gain = gain_over_init(rows)
    if gain is None:
        return ""
    new, old = (row for row in rows if row.n not in (0, "auto"))
    return (
        f" It is {gain:.2f} times as fast as {old.drafter}. At depth {new.n} it gets "
        f"{new.mean_accepted_length or 1:.2f} tokens a step, against {old.mean_accepted_length or 1:.2f}."
    )


def model_card(record: Record, shape: DrafterShape, hardware: Hardware, rows: Sequence[Row]) -> str:
    job, collected, trained = record.job, record.collected, record.trained
    assert collected and trained
    # The hub refuses a card whose base model is not one of its own.
    base = "" if PurePath(job.model).is_absolute() else f"base_model: {json.dumps(job.model)}\n"
    results = acceptance(rows) + comparison(rows)
    header, *body = cells(rows)
    table = "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *body))
    return f"""\
---
library_name: speculators
{base}tags: [speculative-decoding, {job.method}]
---

# {job.method} drafter for {job.model}

```bash
{serve_line(rows)}
```

It only proposes tokens, and the target checks each. It is made for this very target, and for prompts like
those that it was trained on. On others, expect less.

## Results

On {max(row.trials or 0 for row in rows)} held-out prompts, one at a time, on {hardware}. {results}

{table}

## Method

Made by `draftlane train` with `speculators`, in {duration(sum(record.seconds.values()))}.

| | |
| --- | --- |
| Target's revision | {job.revision or "the default"} |
| Began as | {job.init or "random weights"} |
| Data | {collected.tokens:,} tokens in {collected.answers:,} of the target's own answers |
| Sampling | temperature {job.temperature:g}, at most {job.max_tokens} tokens |
| Target's layers read | {", ".join(map(str, shape.aux_layers))}, of {shape.target_layers} |
| Drafter's layers | {shape.layers} |
| Drafter's vocabulary | {shape.vocabulary:,} of {shape.target_vocabulary:,} tokens |
| Training | {trained.steps:,} steps, {trained.epochs:.1f} epochs, last loss {trained.loss:.2f} |
"""
