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
    """The drafter was measured alone, and is served as any other is: fused with n-gram."""
    words = shlex.split(next(row.command for row in rows if row.n == "auto"))
    return shlex.join(word for word in words if word != "--no-mix-ngram")


def model_card(record: Record, shape: DrafterShape, hardware: Hardware, rows: Sequence[Row]) -> str:
    job, collected, trained = record.job, record.collected, record.trained
    assert collected and trained
    # The hub refuses a card whose base model is not one of its own.
    base = "" if PurePath(job.model).is_absolute() else f"base_model: {json.dumps(job.model)}\n"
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

On {max(row.trials or 0 for row in rows)} held-out prompts, one at a time, on {hardware}. {acceptance(rows)}

{table}

## Method

Made by `draftlane train` with `speculators`, in {duration(sum(record.seconds.values()))}.

| | |
| --- | --- |
| Target's revision | {job.revision or "the default"} |
| Data | {collected.tokens:,} tokens in {collected.answers:,} of the target's own answers |
| Sampling | temperature {job.temperature:g}, at most {job.max_tokens} tokens |
| Target's layers read | {", ".join(map(str, shape.aux_layers))}, of {shape.target_layers} |
| Drafter's layers | {shape.layers} |
| Drafter's vocabulary | {shape.vocabulary:,} of {shape.target_vocabulary:,} tokens |
| Training | {trained.steps:,} steps, {trained.epochs:.1f} epochs, last loss {trained.loss:.2f} |
"""
